"""A stop rule that ends trials as soon as it sees them, or whose key never comes."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job, Row, RunState
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids, notes
from trialhead._model.values import flatten

CODE = "stopped-at-once"
MOST = 0.8


def check(state: RunState, facts: Facts, now: float) -> Iterator[Finding]:
    jobs = [job for job in state.jobs.values() if job.rows]
    missing = {note.reason.facts["key"]: note.reason for note in notes(state, "stop-key-missing")}
    for key, said in missing.items():  # It may have come since that was said.
        if not any(_has(state, row, key) for job in jobs for row in job.rows):
            fix = "Report that key, or give stop one that is reported."
            yield Finding(said.kind, "warning", said.message, (), fix, (), said.facts, key, announced=True)
    by_rule: dict[str, list[Job]] = {}
    for job in jobs:
        if rule := _rule_that_stopped_at_once(state, job):
            by_rule.setdefault(rule, []).append(job)
    for rule, stopped in by_rule.items():
        if len(stopped) >= MOST * len(jobs):
            yield _finding(state, rule, stopped, len(jobs))


def _has(state: RunState, row: Row, key: str) -> bool:
    if key.partition(state.spec.delimiter)[0] in FILLED_IN_KEYS:
        return True
    return key in flatten(row.report.metrics, state.spec.delimiter)


def _rule_that_stopped_at_once(state: RunState, job: Job) -> str | None:
    """Not one that counts steps or seconds, which ends a trial where it was meant to."""
    if job.reason is None or not job.rows[-1].done:
        return None
    facts = job.reason.facts
    if job.reason.kind == "stopper" and len(job.rows) == 1:
        return None if facts["stopper"].startswith("MaximumIterationStopper") else str(facts["stopper"])
    if job.reason.kind != "stop" or facts["key"] in FILLED_IN_KEYS:
        return None
    is_a_count = type(facts["value"]) is int and facts["value"] == facts["limit"]
    if is_a_count or any(_has(state, row, facts["key"]) for row in job.rows[:-1]):
        return None
    return f"stop={{{facts['key']!r}: {w.value(facts['limit'])}}}"


def _finding(state: RunState, rule: str, stopped: list[Job], reporting: int) -> Finding:
    reason, objective = stopped[0].reason, state.spec.objective
    assert reason
    evidence = [f"{w.capital(w.name_and_config(state, job))}: {job.reason}." for job in stopped[:2]]
    when, fix = "first report", "Unless that is meant, check which way it compares, and against what."
    if reason.kind == "stop":
        key, limit = reason.facts["key"], reason.facts["limit"]
        when += f" of {key}"
        evidence.append(
            "A dict in stop ends a trial once the value is at least the limit, whatever the mode."
        )
        if objective and objective.metric == key and objective.mode == "max":
            fix = "Unless that is meant, raise the limit."
        else:
            value = f"result.get({key!r}, float('inf'))"
            if key not in stopped[0].rows[-1].report.metrics:  # A function sees nested results as they are.
                value = "result" + "".join(f"[{part!r}]" for part in key.split(state.spec.delimiter))
            fix = (
                f"To stop once {key} is that low, give a function:\n"
                f"RunConfig(stop=lambda trial_id, result: {value} <= {limit!r})"
            )
    summary = f"{rule} ended {w.share_of_trials(len(stopped), reporting)} at the {when}."
    return Finding(CODE, "warning", summary, tuple(evidence), fix, ids(stopped), {"rule": rule}, rule)

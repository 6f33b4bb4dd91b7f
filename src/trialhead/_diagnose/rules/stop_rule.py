"""A stop rule that ends trials as soon as it sees them, or whose key never comes."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job, Row
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids, notes, thinned
from trialhead._history.catalog import JobList
from trialhead._history.history import History
from trialhead._model.values import flatten

CODE = "stopped-at-once"
MOST = 0.8


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    jobs = run.all_jobs.where("row_count")
    missing = {note.reason.facts["key"]: note.reason for note in notes(run, "stop-key-missing")}
    for key, said in missing.items():  # It may have come since that was said.
        if not any(_has(run, row, key) for job in jobs for row in run.rows(job)):
            fix = "Report that key, or give stop one that is reported."
            yield Finding(said.kind, "warning", said.message, (), fix, (), said.facts, key, announced=True)
    stopped = jobs.among("reason", "stop", "stopper")
    if not any(_rule_that_stopped_at_once(run, job) for job in thinned(stopped)):
        return
    by_rule: dict[str, list[int]] = {}
    for job in stopped:
        if rule := _rule_that_stopped_at_once(run, job):
            by_rule.setdefault(rule, []).append(job.index)
    for rule, indexes in by_rule.items():
        if len(indexes) >= MOST * len(jobs):
            yield _finding(run, rule, jobs.at(indexes), len(jobs))


def _has(run: History, row: Row, key: str) -> bool:
    if key.partition(run.spec.delimiter)[0] in FILLED_IN_KEYS:
        return True
    return key in flatten(row.report.metrics, run.spec.delimiter)


def _rule_that_stopped_at_once(run: History, job: Job) -> str | None:
    """Not one that counts steps or seconds, which ends a trial where it was meant to."""
    if job.reason is None or not job.last_row.done:
        return None
    facts = job.reason.facts
    if job.reason.kind == "stopper" and job.row_count == 1:
        return None if facts["stopper"].startswith("MaximumIterationStopper") else str(facts["stopper"])
    if job.reason.kind != "stop" or facts["key"] in FILLED_IN_KEYS:
        return None
    is_a_count = type(facts["value"]) is int and facts["value"] == facts["limit"]
    if is_a_count or any(_has(run, row, facts["key"]) for row in run.rows(job)[:-1]):
        return None
    return f"stop={{{facts['key']!r}: {w.value(facts['limit'])}}}"


def _finding(run: History, rule: str, stopped: JobList, reporting: int) -> Finding:
    reason, objective = stopped[0].reason, run.spec.objective
    assert reason
    evidence = [f"{w.capital(w.name_and_config(run, job))}: {job.reason}." for job in stopped[:2]]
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
            if key not in stopped[0].last_row.report.metrics:  # A function sees nested results as they are.
                value = "result" + "".join(f"[{part!r}]" for part in key.split(run.spec.delimiter))
            fix = (
                f"To stop once {key} is that low, give a function:\n"
                f"RunConfig(stop=lambda trial_id, result: {value} <= {limit!r})"
            )
    summary = f"{rule} ended {w.share_of_trials(len(stopped), reporting)} at the {when}."
    return Finding(CODE, "warning", summary, tuple(evidence), fix, ids(stopped), {"rule": rule}, rule)

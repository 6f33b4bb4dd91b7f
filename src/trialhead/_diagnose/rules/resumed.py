"""A run that went on from an earlier driver's work, after a preemption, or beside other sweeps."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.state import RunState
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.failures import failed, jobs_of
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids
from trialhead._model.layout import sweep_address
from trialhead._model.units import count_of, format_moment


def check(state: RunState, facts: Facts, now: float) -> Iterator[Finding]:
    if len(state.drivers) > 1:
        yield _resumed(state)
    if len(state.sweeps) > 1:
        yield _other_sweeps(state, facts)
    if cases := failed(state, "preemption"):
        jobs, gave_up = jobs_of(cases), any(case.is_final for case in cases)
        failures = sum(
            it.failure is not None and it.failure.cause != "preemption" for job in jobs for it in job.attempts
        )
        evidence = [
            f"Attempt {case.attempt.number} of {w.name(state, case.job)}: {case.failure.message}"
            for case in cases[-3:]
        ]
        yield Finding(
            "preempted",
            "error" if gave_up else "info",
            w.sentence(
                f"{w.who(state, jobs)} had {count_of(len(cases), 'preemption')} and "
                f"{count_of(failures, 'failure')}{' in all' * (len(jobs) > 1)}"
            ),
            (*evidence, "A preemption does not count against max_failures."),
            "Allow any number of them:\nFailureConfig(max_preemption_failures=-1)" * gave_up,
            ids(jobs),
            {"preemptions": len(cases), "failures": failures},
            announced=True,
        )


def _other_sweeps(state: RunState, facts: Facts) -> Finding:
    own = state.only_sweep or len(state.sweeps)
    folder = facts.uri.rpartition("/")[0] if state.only_sweep else facts.uri
    others = [
        f"{sweep_address(folder, number)} began at {format_moment(sweep.t)}."
        for number, sweep in enumerate(state.sweeps, 1)
        if number != own
    ]
    return Finding(
        "name-reused",
        "info" if state.only_sweep else "warning",
        f"This is sweep {own} of {len(state.sweeps)} under this name. Each started afresh.",
        tuple(others[-w.MAX_NAMED :]),
        "Give such a path to any reader, or to Tuner.restore.",
        facts={"sweep": own, "sweeps": len(state.sweeps)},
        announced=True,
    )


def _resumed(state: RunState) -> Finding:
    latest = len(state.drivers) - 1
    before, since = state.drivers[-2], state.drivers[-1].started.t
    ending = before.stopped.reason.message if before.stopped else "it left no word of why"
    evidence = [
        f"The driver before stopped at {format_moment(before.last_event_at)}: "
        f"{w.first_line(ending, 500).rstrip('.')}."
    ]
    firsts = (
        (job, next((it for it in job.attempts if it.driver == latest), None)) for job in state.jobs.values()
    )
    went_on = [(job, it) for job, it in firsts if it and it.resume_from is not None]
    for job, attempt in went_on[: w.MAX_NAMED]:
        assert attempt.resume_from is not None
        folder = state.checkpoints[attempt.resume_from].path.rpartition("/")[2]
        evidence.append(
            f"{w.capital(w.name(state, job))} went on from {folder} (iteration {attempt.start_iteration})."
        )
    return Finding(
        "resumed",
        "info",
        f"The run was resumed{f' {w.times(latest)}, last' * (latest > 1)} at {format_moment(since)}.",
        tuple(evidence),
        "A new name in RunConfig starts afresh." * (state.kind == "train"),
        facts={"resumes": latest},
        announced=True,
    )

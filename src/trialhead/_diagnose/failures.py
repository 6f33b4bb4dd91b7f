"""Sorts failed attempts by which rule explains them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from trialhead._core.state import Attempt, Job, RunState
from trialhead._diagnose.facts import Facts
from trialhead._model.specs import Failure
from trialhead._model.values import Values

Kind = Literal["memory", "start", "mismatch", "storage", "infeasible", "preemption", "error"]

_KINDS_OF_ERRORS: dict[str, Kind] = {
    "MemoryError": "memory",
    "OutOfMemoryError": "memory",
    "StorageError": "storage",
    "StorageNotSharedError": "storage",
    "InfeasibleRequestError": "infeasible",
}
_KINDS_OF_CAUSES: dict[str, Kind] = {
    "memory": "memory",
    "start": "start",
    "mismatch": "mismatch",
    "preemption": "preemption",
}


class Failed(NamedTuple):
    job: Job
    attempt: Attempt
    failure: Failure

    @property
    def is_final(self) -> bool:
        return self.job.status == "ERROR" and self.attempt is self.job.attempts[-1]


def type_names(failure: Failure) -> list[str]:
    return [entry.rpartition(":")[2] for entry in failure.error_types]


def kind_of(failure: Failure) -> Kind:
    if failure.cause != "preemption":
        for name in type_names(failure):
            if name in _KINDS_OF_ERRORS:
                return _KINDS_OF_ERRORS[name]
    return "mismatch" if "late" in failure.facts else _KINDS_OF_CAUSES.get(failure.cause, "error")


def failed(state: RunState, kind: Kind) -> list[Failed]:
    return [
        Failed(job, attempt, attempt.failure)
        for job in state.jobs.values()
        for attempt in job.attempts
        if attempt.failure is not None and kind_of(attempt.failure) == kind
    ]


def by_cause(cases: list[Failed]) -> list[list[Failed]]:
    """The commonest first."""
    groups: dict[tuple[str, ...], list[Failed]] = {}
    for case in cases:
        groups.setdefault(case.failure.signature(), []).append(case)
    return sorted(groups.values(), key=len, reverse=True)


def jobs_of(cases: list[Failed]) -> list[Job]:
    return list({case.job.id: case.job for case in cases}.values())


def fatal(facts: Facts, *types: str) -> Values | None:
    """The fields of the error that ended the run, if it is of one of these classes."""
    reason = facts.stop_reason
    return (
        reason.facts if facts.outcome == "failed" and reason and reason.facts.get("type") in types else None
    )


def fatal_text(facts: Facts) -> str:
    """What that error said, without its class."""
    reason = facts.stop_reason
    return reason.message.removeprefix(f"{reason.facts.get('type')}: ") if reason else ""

"""What several rules read from a run's trials."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.score import score
from trialhead._core.state import Job, RunState
from trialhead._model import events as ev
from trialhead._model.specs import Objective
from trialhead._model.values import Values, flatten, is_number

_T = TypeVar("_T")
MAX_SAMPLE = 500  # More would cost time, and change no verdict.


def thinned(items: Sequence[_T], limit: int = MAX_SAMPLE) -> Sequence[_T]:
    """At most `limit`, evenly spaced."""
    return items if len(items) <= limit else [items[i * len(items) // limit] for i in range(limit)]


def completed(state: RunState) -> list[Job]:
    return [job for job in state.jobs.values() if job.status == "TERMINATED" and job.rows]


def scored(state: RunState, jobs: Iterable[Job], objective: Objective) -> list[tuple[Job, float]]:
    """Those with a finite score, signed so that higher is better."""
    pairs = ((job, score(state, job, objective)) for job in jobs)
    return [(job, value) for job, value in pairs if value is not None and math.isfinite(value)]


def as_reported(signed: float, objective: Objective) -> float:
    return objective.signed(signed) + 0  # Never -0.0.


def chosen(state: RunState, job: Job) -> Values:
    """What the search chose, as it was at the latest report."""
    flat = flatten(job.result_config, state.spec.delimiter)
    return {key: flat.get(key, item) for key, item in job.varied.items()}


def ids(jobs: Iterable[Job]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(job.id for job in jobs))


def search_facts(state: RunState) -> Values:
    return state.drivers[-1].started.search if state.drivers else {}


def notes(state: RunState, *kinds: str) -> list[ev.Noted]:
    return [note for note in state.notes if note.reason.kind in kinds]


def configs_changed(state: RunState) -> bool:
    """As under population-based training, where a config no longer accounts for a result."""
    return any(
        isinstance(change, ev.JobChanged) and change.resume_from is not None for change in state.changes
    )


def last_numbers(state: RunState, job: Job) -> Values:
    """The numbers in the user's last report."""
    flat = flatten(job.rows[-1].report.metrics, state.spec.delimiter)
    return {key: item for key, item in flat.items() if is_number(item) and key not in FILLED_IN_KEYS}


def outcome_of(state: RunState, job: Job) -> tuple[tuple[str, float], ...]:
    """What a trial came to: its last score or, where the run has no metric, all that it last reported."""
    objective = state.spec.objective
    if objective is None:
        numbers = last_numbers(state, job)
        return tuple((str(key), item) for key, item in numbers.items() if state.spec.metric in (None, key))
    return tuple(
        (objective.metric, as_reported(value, objective)) for _, value in scored(state, [job], objective)
    )

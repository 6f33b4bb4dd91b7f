"""What the panels share: reading a question, choosing trials, and values that JSON can hold."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any, TypeVar

from trialhead._core.state import Job
from trialhead._dashboard.follow import FollowedRun
from trialhead._diagnose.trials import thinned
from trialhead._model.errors import TrialheadError
from trialhead._model.events import Event
from trialhead._model.values import Values
from trialhead._present.literals import Cell, cell
from trialhead._present.plots.common import identity, sample_of
from trialhead._present.text import one_line

Query = Mapping[str, str]
_T = TypeVar("_T")
_Sample = TypeVar("_Sample", bound=Event)


class NotFoundError(TrialheadError):
    """The page asked for something that the run doesn't have."""


def job_in(run: FollowedRun, query: Query) -> Job:
    if (job := run.view.every_job.get(query.get("trial", ""))) is None:
        raise NotFoundError(f"The run has no trial {query.get('trial', '')!r}.")
    return job


def number_in(query: Query, key: str, default: float) -> float:
    try:
        number = float(query.get(key, default))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise NotFoundError(f"{key} must be a number, not {query[key]!r}.")
    return number


def cells(values: Values, limit: int, width: int = 300) -> dict[str, Cell]:
    return {one_line(str(key)): cell(value, width) for key, value in islice(values.items(), limit)}


def by_attempt(job: Job, samples: Sequence[_Sample], limit: int) -> list[list[Sequence[_Sample]]]:
    """For each attempt that has any, its samples in stretches. There are about `limit` of those in all."""
    starts, step = [it.started_at for it in job.attempts], -(-len(samples) // limit)
    attempts = (list(its) for _, its in groupby(samples, lambda it: bisect_left(starts, it.t)))
    return [[its[start : start + step] for start in range(0, len(its), step)] for its in attempts]


def linked(jobs: Sequence[Job], limit: int) -> dict[str, Any]:
    return {"trials": list(map(identity, jobs[:limit])), "more_trials": max(0, len(jobs) - limit)}


def ends_kept(items: Sequence[_T], limit: int) -> Sequence[_T]:
    """At most `limit`, evenly spaced, with the first and the last."""
    return items if len(items) <= limit else [*thinned(items[:-1], limit - 1), items[-1]]


def notable_jobs(run: FollowedRun, limit: int) -> list[Job]:
    return sample_of(run.view, run.board, run.view.jobs(), limit)

"""What the panels share: reading a question, choosing trials, and values that JSON can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from trialhead._core.state import Job
from trialhead._dashboard.follow import FollowedRun
from trialhead._diagnose.trials import thinned
from trialhead._model.errors import TrialheadError
from trialhead._present.tables import label_of, state_word
from trialhead._present.text import format_value

Query = Mapping[str, str]
_T = TypeVar("_T")
_LARGEST_EXACT = 2**53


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


def finite(value: Any) -> float | None:
    """What can be plotted. Seven digits are more than a screen shows."""
    if isinstance(value, (int, float)) and abs(value) < 1e300:
        return float(f"{value:.7g}") if abs(value) < 1e6 else float(value)
    return None


def cell(value: Any, width: int = 80) -> float | str:
    """A number that the page can sort by, or else text."""
    if type(value) is int and abs(value) <= _LARGEST_EXACT:
        return value
    if type(value) is float and math.isfinite(value):
        return value
    return format_value(value, width)


def identity(job: Job) -> dict[str, Any]:
    return {"id": job.id, "label": label_of(job), "state": state_word(job)}


def ends_kept(items: Sequence[_T], limit: int) -> Sequence[_T]:
    """At most `limit`, evenly spaced, with the first and the last."""
    return items if len(items) <= limit else [*thinned(items[:-1], limit - 1), items[-1]]


def notable_jobs(run: FollowedRun, limit: int, among: Sequence[Job] | None = None) -> list[Job]:
    """All of them, or else the best, the running, some that failed, and an even sample of the rest."""
    jobs = run.view.jobs() if among is None else among
    if len(jobs) <= limit:
        return list(jobs)
    share, allowed = limit // 6, {job.id for job in jobs}
    failed = (job for job in jobs if job.status == "ERROR")
    first = chain(run.board.top(share), islice(run.state.live.values(), share), islice(failed, share))
    chosen = {job.id: job for job in first if job.id in allowed}
    rest = [job for job in jobs if job.id not in chosen]
    return sorted([*chosen.values(), *thinned(rest, limit - len(chosen))], key=lambda job: job.index)

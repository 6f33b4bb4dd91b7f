"""The one meaning of "best", for trials and for checkpoints. Every reader and retention rank by this."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trialhead._core.rows import metric_of
from trialhead._core.state import Job, Row, RunState
from trialhead._model.specs import Objective
from trialhead._model.values import opaque_leaves

TRIAL_INDEX = "__trial_index__"
"""The config key that says which of a `Repeater`'s repeats a trial is, from 0."""

SCOPES = {"last": 1, "all": None, "avg": None, "last-5-avg": 5, "last-10-avg": 10}
"""How many of a job's latest values each scope looks at."""

NO_NUMBER, NAN, INFINITE, FINITE = range(4)


def score(
    state: RunState, job: Job, objective: Objective, scope: str = "last", rows: Sequence[Row] | None = None
) -> float | None:
    """Signed so that higher is better, and perhaps not finite. Reports without a number are passed over."""
    values = []
    for row in reversed(job.rows if rows is None else rows):
        value = metric_of(state, job, row, objective.metric)
        if isinstance(value, (int, float)):
            values.append(objective.signed(value))
            if len(values) == SCOPES[scope]:
                break
    if not values:
        return None
    return max(values, key=_rank) if scope == "all" else _mean(values)


def rank_of(value: object, objective: Objective) -> tuple[int, float]:
    """A sort key for one reported value, worst first. Infinity of either sign is a run gone wrong."""
    return _rank(objective.signed(value) if isinstance(value, (int, float)) else None)


def _rank(signed: float | None) -> tuple[int, float]:
    if signed is None or signed != signed:
        return (NO_NUMBER if signed is None else NAN, 0.0)
    return (FINITE if math.isfinite(signed) else INFINITE, signed)


def _mean(values: Sequence[float]) -> float:
    return values[0] if len(values) == 1 else sum(values) / len(values)


class Standing(NamedTuple):
    """A job's place. It compares field by field, and the greater is the better."""

    kind: int  # Of its own score.
    did_not_fail: bool
    is_settled: bool  # Most repeats of its config have a finite score, and none an infinite one.
    mean: float  # Signed, over those repeats. Without repeats, its own score.
    score: float
    earliness: int
    job: str
    repeats: int  # How many scores the mean is of.


def config_key(state: RunState, job: Job) -> str:
    """Equal for the jobs that a `Repeater` gave one config. Any other job has a key of its own."""
    config = job.config if job.suggestion is None else job.suggestion
    if state.spec.repeat == 1 and TRIAL_INDEX not in config:
        return job.id
    shared = {key: value for key, value in config.items() if key != TRIAL_INDEX}
    return repr(shared) + "".join(leaf.digest or "" for leaf in opaque_leaves(shared))


def standings_of(
    state: RunState, repeats: Iterable[tuple[Job, float | None]], finite_only: bool = True
) -> list[Standing]:
    """For the jobs of one config, with their scores. A failed repeat doesn't move the others' mean."""
    ranks = [(job, *_rank(signed)) for job, signed in repeats]
    if not finite_only:
        ranks = [(job, FINITE if kind == INFINITE else kind, value) for job, kind, value in ranks]
    standings = []
    for did_not_fail in {job.status != "ERROR" for job, _, _ in ranks}:
        peers = [it for it in ranks if (it[0].status != "ERROR") == did_not_fail]
        values = [value for _, kind, value in peers if kind == FINITE]
        is_settled = 2 * len(values) > state.spec.repeat and all(kind != INFINITE for _, kind, _ in peers)
        pooled = _rank(_mean(values))[1] if values else 0.0
        for job, kind, value in peers:
            mean, count = (pooled, len(values)) if kind == FINITE else (value, 1)
            standings.append(Standing(kind, did_not_fail, is_settled, mean, value, -job.index, job.id, count))
    return standings


def ranked(
    state: RunState, jobs: Iterable[Job], objective: Objective, scope: str = "last", finite_only: bool = True
) -> list[Standing]:
    """All of them, best first. Without `finite_only`, infinity counts as a number like any other."""
    configs: dict[str, list[tuple[Job, float | None]]] = {}
    for job in jobs:
        configs.setdefault(config_key(state, job), []).append((job, score(state, job, objective, scope)))
    standings = (it for repeats in configs.values() for it in standings_of(state, repeats, finite_only))
    return sorted(standings, reverse=True)


def best_job(
    state: RunState, jobs: Iterable[Job], objective: Objective, scope: str = "last", finite_only: bool = True
) -> Job | None:
    standings = ranked(state, jobs, objective, scope, finite_only)
    if standings and standings[0].kind >= (FINITE if finite_only else NAN):
        return state.jobs[standings[0].job]
    return None

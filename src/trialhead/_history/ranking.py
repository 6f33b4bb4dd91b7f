"""Checks what a caller wants trials ranked by, and says why none is the best."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from trialhead._core.rows import metric_of, result_of
from trialhead._core.score import NAN, SCOPES, rank_of, score
from trialhead._core.state import Job, Row, RunState
from trialhead._model.checks import near_match
from trialhead._model.specs import Mode, Objective
from trialhead._model.units import count_of
from trialhead._model.values import flatten


def check_mode(mode: Any) -> Mode:
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
    return "min" if mode == "min" else "max"


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {', '.join(map(repr, SCOPES))}, not {scope!r}.")


def best_row(state: RunState, job: Job, objective: Objective) -> Row | None:
    ranks = ((rank_of(metric_of(state, job, row, objective.metric), objective), row) for row in job.rows)
    return max((it for it in ranks if it[0][0] > NAN), key=lambda it: it[0], default=(None, None))[1]


def why_no_best(state: RunState, jobs: Sequence[Job], objective: Objective, scope: str = "last") -> str:
    """A sentence for when `best_job` found nothing."""
    metric = objective.metric
    scores = [value for job in jobs if (value := score(state, job, objective, scope)) is not None]
    if scores:
        what = "NaN" if all(map(math.isnan, scores)) else "NaN or infinite"
        which = "the only trial" if len(scores) == 1 else f"all {count_of(len(scores), 'trial')}"
        return f"{metric!r} was {what} in {which}{'' if len(scores) == len(jobs) else ' that reported it'}."
    reporting = [job for job in jobs if job.rows]
    if not reporting:
        failed = sum(job.status == "ERROR" for job in jobs)
        return f"No trial reported anything ({count_of(len(jobs), 'trial')}, {failed} failed)."
    delimiter = state.spec.delimiter
    for job in reporting:
        value = flatten(result_of(state, job, job.rows[-1]), delimiter).get(metric)
        if value is not None:
            return f"{metric!r} is not a number: trial {job.id} reported {value!r:.80}."
    keys = {key for job in reporting for key in flatten(job.rows[-1].report.metrics, delimiter)}
    return f"No trial reported {metric!r}. {name_the_keys(metric, keys)}"


def name_the_keys(wanted: str, keys: Iterable[Any]) -> str:
    names = sorted(map(str, keys))
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    near = near_match(wanted, names)
    return f"The reported keys are {listed or 'none'}." + (f" Did you mean {near!r}?" if near else "")

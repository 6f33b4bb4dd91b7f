"""Learning curves: one for each trial of a sweep, or for each rank of a trainer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trialhead._core.rows import metric_of
from trialhead._core.state import Job, Row
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, finite, identity, notable_jobs
from trialhead._history.history import History
from trialhead._model.values import lookup
from trialhead._present.text import one_line

MAX_CURVES = 300
MAX_RANKS = 32
POINTS_IN_ALL = 30_000
MAX_POINTS = 1000


def curves(run: FollowedRun, query: Query) -> dict[str, Any]:
    view, metric = run.view, query.get("metric", "")
    reporting = [job for job in view.all_jobs if job.row_count]
    if view.kind == "train":
        return _by_rank(view, reporting[0], metric) if reporting else {"series": [], "total": 0}
    jobs = notable_jobs(run, MAX_CURVES, reporting)
    limit = min(MAX_POINTS, POINTS_IN_ALL // max(1, len(jobs)))
    series = [
        {
            **identity(job),
            "why": one_line(str(job.reason or ""), 120),
            **curve_of(view, job, metric, limit),
        }
        for job in jobs
    ]
    return {"series": [it for it in series if it["x"]], "sampled": len(jobs), "total": len(reporting)}


def curve_of(view: History, job: Job, metric: str, limit: int) -> dict[str, Any]:
    return _columns(((row, metric_of(view.state, job, row, metric)) for row in view.rows(job)), limit)


def _by_rank(view: History, job: Job, metric: str) -> dict[str, Any]:
    ranks = 1 + max(len(row.report.other_ranks) for row in view.rows(job))
    shown = min(ranks, MAX_RANKS)
    limit = min(MAX_POINTS, POINTS_IN_ALL // shown)

    def value_of(row: Row, rank: int) -> Any:
        others = row.report.other_ranks
        metrics = row.report.metrics if rank == 0 else others[rank - 1] if rank <= len(others) else {}
        return lookup(metrics, metric, view.spec.delimiter)

    series = [
        {"rank": rank, **_columns(((row, value_of(row, rank)) for row in view.rows(job)), limit)}
        for rank in range(shown)
    ]
    saved = (view.every_checkpoint[it].row for it in job.checkpoints[-50:])
    return {
        "series": [it for it in series if it["x"]],
        "sampled": shown,
        "total": ranks,
        "saved": _columns(((row, value_of(row, 0)) for row in saved if row), limit),
    }


def _columns(values: Iterable[tuple[Row, Any]], limit: int) -> dict[str, Any]:
    """A NaN or infinity becomes a gap."""
    numbers = [(row, value) for row, value in values if isinstance(value, (int, float))]
    points = [(row, finite(value)) for row, value in _with_extremes(numbers, limit)]
    return {
        "x": [row.report.iteration for row, _ in points],
        "t": [round(row.report.total_s, 3) for row, _ in points],
        "y": [value for _, value in points],
    }


def _with_extremes(points: list[tuple[Row, float]], limit: int) -> list[tuple[Row, float]]:
    """Keeps the lowest and highest point of each stretch, so that thinning never hides a spike."""
    if len(points) <= limit:
        return points
    values, kept = [value for _, value in points], {0, len(points) - 1}
    stretches = limit // 2 - 1
    for number in range(stretches):
        stretch = range(number * len(points) // stretches, (number + 1) * len(points) // stretches)
        kept |= {min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)}
    return [points[place] for place in sorted(kept)]

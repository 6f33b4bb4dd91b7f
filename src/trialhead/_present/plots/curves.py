"""Learning curves: one for each trial of a sweep, or for each rank of a trainer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import chain
from statistics import median_low
from typing import Any

from trialhead._core.rows import metric_of
from trialhead._core.state import Job, Row
from trialhead._history.catalog import JobList
from trialhead._history.frames import reported_with_validation
from trialhead._history.history import History
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.parents import Point, curve_before
from trialhead._model.events import Reported
from trialhead._model.units import count_of
from trialhead._model.values import lookup
from trialhead._present.plots.common import (
    MAX_TIP,
    Plot,
    Y,
    finite,
    plain,
    readable_range,
    sample_of,
    time_unit,
    titled,
    tooltip,
    with_range,
)
from trialhead._present.tables import label_of, state_word
from trialhead._present.text import one_line

MAX_CURVES = 300
MAX_RANKS, MAX_NAMED_RANKS = 32, 8
POINTS_IN_ALL = 30_000
MAX_POINTS = 1000
_GROUPS = ("stopped", "waiting", "paused", "finished", "failed", "running", "best")  # The last is on top.
_ENDS = {"stopped": "x-thin", "failed": "triangle-down"}
_Line = dict[str, Any]
_Step = Reported | Point


def curves(run: History, board: Leaderboard, metric: str) -> Plot:
    """`time_axis` takes the place of the x axis where the lines are drawn by `t`."""
    reporting = run.all_jobs.where("row_count")
    value = f"{plain(metric)} {Y} at %{{xaxis.title.text}} %{{x}}"
    if run.kind == "train":
        plot = _by_rank(run, reporting[0], metric, tooltip(value)) if reporting else {"data": []}
    else:
        plot = _by_trial(run, board, reporting, metric, tooltip(value, "%{hovertext}"))
    lines = [line for trace in plot["data"] for line in trace["lines"] if line["x"]]
    if not lines:
        return {"absent": "No number has been reported for this metric."}
    unit, scale = time_unit(max(line["t"][-1] for line in lines))
    for line in lines:
        line["t"] = [round(t / scale, 5) for t in line["t"]]
    steps = {"dtick": 1} if all(line["x"][-1] < 6 for line in lines) else {}
    layout = {"xaxis": titled("iteration" if run.kind == "tune" else "report", **steps)}
    plot |= {"layout": layout, "time_axis": titled(f"training time ({unit})"), "time_scale": scale}
    drawn = [line for trace in plot["data"] if "lines" in trace["mode"] for line in trace["lines"]]
    if broken := sum(None in line["y"] for line in drawn):
        said = f"NaN or infinity is left out of {count_of(broken, 'curve')}"
        plot["note"] = ". ".join(filter(None, (plot["note"], said)))
    return with_range(plot, *range_of_curves(drawn))


def range_of_curves(lines: Iterable[_Line]) -> tuple[list[float], tuple[float, float] | None]:
    """Their values, and the range in which they are readable. Where most curves begin is always in it."""
    curves = [ys for line in lines if (ys := [it for it in line["y"] if it is not None])]
    values = [it for ys in curves for it in ys]
    return values, readable_range(values, median_low([abs(ys[0]) for ys in curves] or [0]))


def curve_of(run: History, job: Job, metric: str, limit: int) -> dict[str, Any]:
    """A continued trial's begins with its parents'."""
    inherited = ((point, point.result.get(metric)) for point in curve_before(run, job))
    own = ((row.report, metric_of(run.state, job, row, metric)) for row in run.rows(job))
    return _columns(chain(inherited, own), limit)


def _by_trial(run: History, board: Leaderboard, reporting: JobList, metric: str, tip: str) -> Plot:
    jobs, best = sample_of(run, board, reporting, MAX_CURVES), board.best()
    limit = min(MAX_POINTS, POINTS_IN_ALL // max(1, len(jobs)))
    groups: dict[str, list[_Line]] = {}
    for job in jobs:
        why = one_line(str(job.reason or state_word(job)), 120)
        line = {"id": job.id, "text": plain(label_of(job, MAX_TIP)), "hovertext": plain(why)}
        if (curve := curve_of(run, job, metric, limit))["x"]:
            groups.setdefault("best" if best and job.id == best.id else state_word(job), []).append(
                line | curve
            )
    names = [name for name in _GROUPS if name in groups]
    opacity = max(0.3, min(0.8, 5 / max(1, len(jobs)) ** 0.5))
    data = []
    for name in names:
        shared = {"legendgroup": name, "hovertemplate": tip}
        marker = {
            "color": name,
            "symbol": _ENDS.get(name, "circle"),
            "size": 7 if name == "best" or name in _ENDS else 5,
            "line": {"color": name, "width": 1.5 if name == "stopped" else 0},
        }
        style = {
            "line": {"color": name, "width": 2.8 if name == "best" else 1.3},
            "opacity": 1 if name in ("best", "running") else opacity,
        }
        ends = {"lines": list(map(_last_point, groups[name])), "marker": marker, "showlegend": False}
        data.append({"name": name, "mode": "lines", "lines": groups[name], **style, **shared})
        data.append({"name": f"{name} ends", "mode": "markers", **ends, **shared})
    note = f"{len(jobs):,} of {len(reporting):,} trials: the best, the running and an even sample"
    legend = [("stopped early" if it == "stopped" else it, it, _ENDS.get(it, "line")) for it in names[::-1]]
    return {"data": data, "legend": legend, "note": note * (len(jobs) < len(reporting))}


def _last_point(line: _Line) -> _Line:
    last = max((place for place, value in enumerate(line["y"]) if value is not None), default=0)
    return line | {axis: [line[axis][last]] for axis in "xty"}


def _by_rank(run: History, job: Job, metric: str, tip: str) -> Plot:
    ranks = 1 + max(len(row.report.other_ranks) for row in run.rows(job))
    shown = min(ranks, MAX_RANKS)
    limit = min(MAX_POINTS, POINTS_IN_ALL // shown)

    def line_of(text: str, rows: Iterable[Row], rank: int) -> _Line:
        def value_of(row: Row) -> Any:
            metrics = (reported_with_validation(run, row), *row.report.other_ranks)
            return lookup(metrics[rank], metric, run.spec.delimiter) if rank < len(metrics) else None

        return {"text": text, **_columns(((row.report, value_of(row)) for row in rows), limit)}

    lines = {rank: it for rank in range(shown) if (it := line_of(f"rank {rank}", run.rows(job), rank))["x"]}
    mode = "lines+markers" if all(len(line["x"]) < 3 for line in lines.values()) else "lines"
    colors = {rank: f"series-{rank % 8}" for rank in lines}
    data: list[dict[str, Any]] = [
        {
            "name": line["text"],
            "mode": mode,
            "lines": [line],
            "line": {"color": colors[rank], "width": 1.3 if rank else 2},
        }
        for rank, line in reversed(lines.items())
    ]
    legend = [(lines[rank]["text"], colors[rank], "line") for rank in lines if len(lines) > 1][
        :MAX_NAMED_RANKS
    ]
    saved = line_of(
        "checkpoint", filter(None, (run.every_checkpoint[it].row for it in job.checkpoints[-50:])), 0
    )
    if saved["x"]:
        marker = {"symbol": "diamond", "size": 7, "color": "card", "line": {"color": "text", "width": 1.3}}
        data.append({"name": "checkpoints", "mode": "markers", "lines": [saved], "marker": marker})
        legend.append(("checkpoint", "text", "diamond"))
    note = f"{shown:,} of {ranks:,} ranks" * (shown < ranks)
    return {"data": [trace | {"hovertemplate": tip} for trace in data], "legend": legend, "note": note}


def _columns(values: Iterable[tuple[_Step, Any]], limit: int) -> dict[str, Any]:
    """A NaN or infinity becomes a gap."""
    numbers = [(row, value) for row, value in values if isinstance(value, (int, float))]
    points = [(row, finite(value)) for row, value in _with_extremes(numbers, limit)]
    return {
        "x": [row.iteration for row, _ in points],
        "t": [round(row.total_s, 3) for row, _ in points],
        "y": [value for _, value in points],
    }


def _with_extremes(points: list[tuple[_Step, float]], limit: int) -> list[tuple[_Step, float]]:
    """Keeps the lowest and highest point of each stretch, so that thinning never hides a spike or a gap."""
    if len(points) <= limit:
        return points
    values, kept = [value for _, value in points], {0, len(points) - 1}
    stretches = limit // 2 - 1
    for number in range(stretches):
        stretch = range(number * len(points) // stretches, (number + 1) * len(points) // stretches)
        usable = [place for place in stretch if abs(values[place]) < math.inf]
        if usable:
            kept |= {min(usable, key=values.__getitem__), max(usable, key=values.__getitem__)}
        if len(usable) < len(stretch):
            kept.add(min(set(stretch).difference(usable)))
    return [points[place] for place in sorted(kept)]

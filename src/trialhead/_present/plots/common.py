"""What the plots share: choosing trials, and values and text that are safe to draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

from trialhead._core.state import Job
from trialhead._diagnose.trials import thinned
from trialhead._history.catalog import JobList
from trialhead._history.history import History
from trialhead._history.leaderboard import Leaderboard
from trialhead._model.units import count_of, format_number
from trialhead._present.tables import label_of, state_word
from trialhead._present.text import one_line

Plot = dict[str, Any]
X, Y = "%{x:.7~g}", "%{y:.7~g}"
MAX_LABEL, MAX_TIP = 300, 64
FAR, ALL_FAR = 20, 1000  # Times the usual size of a value.
# Plotly reads tags and formulas in every label, and fields in a tooltip.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "%": "&#37;"})


def plain(text: object) -> str:
    """All text from a run must pass through this on its way into a trace or a layout."""
    return one_line(str(text)).translate(_ENTITIES)


def titled(title: object, **axis: Any) -> dict[str, Any]:
    return {"title": {"text": plain(title)}, **axis}


def tooltip(*lines: str) -> str:
    """A point's `text` in bold, and then these."""
    return "<br>".join(["<b>%{text}</b>", *lines]) + "<extra></extra>"


def dots(name: str, points: Sequence[tuple[Job, Any, Any]], tip: str, **marker: Any) -> dict[str, Any]:
    """A trace with a point for each job, at its x and y."""
    return {
        "name": name,
        "mode": "markers",
        "x": [x for _, x, _ in points],
        "y": [y for _, _, y in points],
        "customdata": [job.id for job, _, _ in points],
        "text": [plain(label_of(job, MAX_TIP)) for job, _, _ in points],
        "hovertemplate": tip,
        "marker": marker,
    }


def finite(value: Any) -> float | None:
    """What can be plotted. Twelve digits leave out the noise of arithmetic, which an axis would magnify."""
    if isinstance(value, (int, float)) and abs(value) < 1e300:
        return float(f"{value:.12g}") if abs(value) < 1e6 else float(value)
    return None


def identity(job: Job) -> dict[str, Any]:
    return {"id": job.id, "label": label_of(job, MAX_LABEL), "state": state_word(job)}


def sample_of(run: History, board: Leaderboard, jobs: JobList, limit: int) -> list[Job]:
    """All of them, or else the best, the running, some that failed, and an even sample of the rest."""
    if len(jobs) <= limit:
        return list(jobs)
    share = limit // 6
    failed = thinned(jobs.among("status", "ERROR"), share)
    first = chain(board.top(share), islice(run.state.live.values(), share), failed)
    chosen = {job.index for job in first}.intersection(jobs.indexes)
    rest = [index for index in jobs.indexes if index not in chosen]
    return list(jobs.at(sorted([*chosen, *thinned(rest, limit - len(chosen))])))


def readable_range(values: Sequence[float], usual: float = 0.0) -> tuple[float, float] | None:
    """That of the other values, if some are so large that those would all lie flat.

    `usual` is a size that is known to be ordinary, such as that of a loss before training.
    """
    sizes = sorted(abs(it) for it in values if it)
    if len(sizes) < 2:
        return None
    size, *upper = (sizes[(len(sizes) - 1) * quarter // 4] for quarter in (1, 2, 3))
    for quartile in upper:  # Up to half of the values may be far.
        size = quartile if quartile <= ALL_FAR * size else size
    limit = FAR * max(size, usual)
    near = [it for it in values if abs(it) <= limit]
    return (min(near), max(near)) if sizes[-1] > FAR * limit else None


def with_range(
    plot: Plot, values: Sequence[float], span: tuple[float, float] | None, axis: str = "yaxis"
) -> Plot:
    """If any of `values` lies outside of `span`, the plot keeps to that, and its note says so."""
    if span is None or not (far := [it for it in values if not span[0] <= it <= span[1]]):
        return plot
    settings = plot["layout"].get(axis, {})
    low, high = map(math.log10, span) if settings.get("type") == "log" else span
    margin = 0.08 * ((high - low) or abs(high) or 1)
    said = f"{count_of(len(far), 'value')} off the chart, as far as {format_number(max(far, key=abs))}"
    return plot | {
        "layout": plot["layout"] | {axis: settings | {"range": [low - margin, high + margin]}},
        "spans": plot.get("spans", {}) | {axis: span},
        "note": ". ".join(filter(None, (plot.get("note"), said))),
    }


def time_unit(seconds: float) -> tuple[str, int]:
    return ("h", 3600) if seconds > 3 * 3600 else ("min", 60) if seconds > 600 else ("s", 1)

"""How the best result moved: by trial within a sweep, by compute between runs, and against another metric."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trialhead._core.state import Job
from trialhead._diagnose.trials import thinned
from trialhead._history.compute import contenders
from trialhead._history.history import History
from trialhead._history.ranking import entries_of, pareto_front
from trialhead._model.specs import ConfirmedLeader, Objective
from trialhead._model.units import count_of
from trialhead._present.comparison import UNITS, Compared
from trialhead._present.plots.common import (
    Plot,
    X,
    Y,
    dots,
    finite,
    plain,
    readable_range,
    time_unit,
    titled,
    tooltip,
    with_range,
)
from trialhead._present.tables import state_word

MAX_POINTS = 1000
NO_RESULT = "No trial has a result yet."
_STATES = ("finished", "stopped", "failed", "running", "paused", "waiting")


def history(run: History, objective: Objective | None) -> Plot:
    """Each trial's latest value in the order of submission, and the records among those that could win."""
    if objective is None:
        return {"absent": "Set metric and mode in TuneConfig to rank trials."}
    values = _latest(run, objective)
    means = {run.catalog.index_of[it.job]: it.mean for it in contenders(run, objective)}
    records: list[int] = []
    for index in sorted(means.keys() & values.keys()):
        if not records or means[index] > means[records[-1]]:
            records.append(index)
    if not records:
        return {"absent": NO_RESULT}
    shown, last = sorted({*thinned(list(values), MAX_POINTS), *records}), max(values)
    best = [finite(objective.signed(means[index])) for index in records]
    points = [(run.job_at(index), index, values[index]) for index in shown]
    data = [
        _steps("best so far", [*records, last], [*best, best[-1]]),
        *_by_state(points, f"{plain(objective.metric)} {Y}"),
    ]
    legend = [("best so far", "best", "line"), *((it["name"], it["name"], "dot") for it in data[1:])]
    plot = {
        "data": data,
        "layout": {
            "xaxis": titled("trial number", **({"dtick": 1} if last < 6 else {})),
            "yaxis": titled(f"last {objective.metric}"),
        },
        "legend": legend,
        "note": f"{len(shown):,} of {len(values):,} trials, and every record" * (len(shown) < len(values)),
    }
    drawn = [value for _, _, value in points]
    if objective == run.spec.objective and (
        winner := run.state.confirmation and run.state.confirmation.winner
    ):
        data.append(_confirmed(run, winner))
        legend.append(("confirmed mean", "text", "diamond"))
    span = readable_range(drawn, abs(best[-1] or 0) if objective.mode == "max" else 0.0)
    return with_range(plot, drawn, span)


def _confirmed(run: History, winner: ConfirmedLeader) -> dict[str, Any]:
    """Its mean under fresh seeds, with the interval, at the place of the search's own trial."""
    job, tip = run.every_job[winner.trial], tooltip(f"{Y}, the mean of {count_of(winner.n, 'fresh seed')}")
    marker = {"symbol": "diamond", "size": 9, "color": "card", "line": {"color": "text", "width": 1.5}}
    trace = dots("confirmed mean", [(job, job.index, finite(winner.mean))], tip, **marker)
    if winner.mean is not None and winner.high is not None:
        trace["error_y"] = {"array": [finite(winner.high - winner.mean)], "color": "text", "thickness": 1.3}
    return trace


def pareto(run: History, across: Objective, up: Objective, best: Sequence[Job] | None = None) -> Plot:
    """Each trial's latest value of two metrics, and the trials that no other beats in both.

    `best` is a front in more objectives than these, to mark in place of that.
    """
    xs, ys = _latest(run, across), _latest(run, up)
    scored = sorted(xs.keys() & ys.keys())
    if not scored:
        return {"absent": "No trial has a finite value of both metrics."}
    marked = pareto_front(run, run.all_jobs.at(scored), across, up) if best is None else best
    front = [job.index for job in marked if job.index in xs and job.index in ys]
    shown = sorted({*thinned(scored, MAX_POINTS), *front})
    said = f"{plain(across.metric)} {X}<br>{plain(up.metric)} {Y}"
    line = dots(
        "Pareto front",
        [(run.job_at(it), xs[it], ys[it]) for it in front],
        tooltip(said),
        color="best",
        size=9,
    )
    if best is None:
        line |= {"mode": "lines+markers", "line": {"shape": "vh", "color": "best", "width": 2}}
    others = _by_state([(run.job_at(it), xs[it], ys[it]) for it in shown], said)
    plot = {
        "data": [*others, line],
        "legend": [("Pareto front", "best", "dot"), *((it["name"], it["name"], "dot") for it in others)],
        "layout": {
            axis: titled(f"{it.metric} ({it.mode})") for axis, it in (("xaxis", across), ("yaxis", up))
        },
        "note": f"{len(shown):,} of {len(scored):,} trials, and all of the front"
        * (len(shown) < len(scored)),
    }
    across_values, up_values = ([values[it] for it in shown] for values in (xs, ys))
    plot = with_range(plot, across_values, readable_range(across_values), "xaxis")
    return with_range(plot, up_values, readable_range(up_values))


def against_compute(compared: Compared) -> Plot:
    """A line for each run, which goes on to all that the run spent."""
    if compared.equal_compute is None:
        return {"absent": "The runs have no metric in common to rank by. Give compare() a metric and a mode."}
    unit, scale = time_unit(max(row[compared.unit] for row in compared.runs))
    data = []
    for number, row in enumerate(compared.runs):
        if steps := [step for step in compared.progress if step["name"] == row["name"]]:
            x, y = ([step[key] for step in (*steps, row)] for key in (compared.unit, "best"))
            trace = _steps(plain(row["name"]), [it / scale for it in x], y, f"series-{number % 8}")
            data.append(trace | {"mode": "lines+markers", "hoverinfo": "x+y+name"})
    axes = {
        "xaxis": titled(f"{UNITS[compared.unit]} ({unit})"),
        "yaxis": titled(f"best {compared.runs[0]['metric']}"),
    }
    legend = [(name, f"series-{number % 8}") for number, name in enumerate(compared.names)]
    plot = {"data": data, "layout": axes, "legend": legend, "time_scale": scale}
    values = [step["best"] for step in compared.progress]
    best = max((abs(row["best"] or 0) for row in compared.runs), default=0)
    return with_range(plot, values, readable_range(values, best)) if data else {"absent": NO_RESULT}


def _latest(run: History, objective: Objective) -> dict[int, float]:
    """By each job's index, where it is finite."""
    entries = entries_of(run, run.searched(), Objective(objective.metric, "max"))
    return {entry.number: value for entry in entries if (value := finite(entry.score)) is not None}


def _steps(name: str, x: Sequence[float], y: Sequence[float | None], color: str = "best") -> dict[str, Any]:
    line = {"shape": "hv", "color": color, "width": 2}
    return {"name": name, "mode": "lines", "x": x, "y": y, "line": line, "hoverinfo": "skip"}


def _by_state(points: Sequence[tuple[Job, float, float]], said: str) -> list[dict[str, Any]]:
    groups = {state: [it for it in points if state_word(it[0]) == state] for state in _STATES}
    size = 4 if len(points) > 200 else 7
    return [
        dots(state, members, tooltip(said, state), color=state, size=size, opacity=0.8)
        for state, members in groups.items()
        if members
    ]

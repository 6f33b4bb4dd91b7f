"""The plots that `trialhead.runs` has too."""

from __future__ import annotations

from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, job_in
from trialhead._history.ranking import own_mode
from trialhead._present.plots.curves import curve_of, range_of_curves
from trialhead._present.plots.curves import curves as curves_of
from trialhead._present.plots.parameters import parameters as parameters_of

MAX_SLICES = 8
CURVE_POINTS = 600


def curves(run: FollowedRun, query: Query) -> dict[str, Any]:
    return curves_of(run.view, run.board, query.get("metric", ""))


def curve(run: FollowedRun, query: Query) -> dict[str, Any]:
    """One trial's, with the `span` in which it is readable if that is not all of it."""
    metric = query.get("metric", "")
    line = curve_of(run.view, job_in(run, query), metric, CURVE_POINTS)
    return line | {"metric": metric, "span": range_of_curves([line])[1]}


def parameters(run: FollowedRun, query: Query) -> dict[str, Any]:
    metric = query.get("metric", "")
    return parameters_of(run.view, run.board, metric, own_mode(run.view, metric), MAX_SLICES)

"""The best trials where there is no single best score: a Pareto front, or leaders under fresh seeds."""

from __future__ import annotations

from typing import Any

from trialhead._core.score import score
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import NotFoundError, Query
from trialhead._history.leaderboard import spread_of
from trialhead._model.specs import Objective
from trialhead._present.literals import cell
from trialhead._present.plots.common import finite, identity
from trialhead._present.plots.progress import pareto

MAX_LISTED = 100


def front(run: FollowedRun, query: Query) -> dict[str, Any]:
    """`across` and `up` name the two objectives to plot."""
    view, best = run.view, run.board.front()
    objectives = {it.metric: it for it in view.spec.objectives}
    across, up = (objectives.get(query.get(axis, "")) for axis in ("across", "up"))
    if across is None or up is None:
        raise NotFoundError("The run has no such objectives.")
    return {
        "plot": pareto(view, across, up, best if len(objectives) > 2 else None),
        "trials": [
            identity(job) | {"values": [cell(score(view, job, Objective(it, "max"))) for it in objectives]}
            for job in spread_of(best, MAX_LISTED)
        ],
    }


def confirmed(run: FollowedRun) -> list[dict[str, Any]]:
    """Best first. Empty until there is a verdict."""
    view, confirmation, objective = run.view, run.state.confirmation, run.state.spec.objective
    if not (confirmation and objective):
        return []
    return [
        {
            **identity(job := view.every_job[it.trial]),
            **{key: getattr(it, key) for key in ("mean", "low", "high", "n", "failed", "tied")},
            "values": [finite(value) for value in it.values if value is not None],
            "search": cell(score(view, job, Objective(objective.metric, "max"))),
        }
        for it in confirmation.verdict or ()
    ]

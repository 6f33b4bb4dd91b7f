"""The data behind each part of the page: plain JSON, of a size that doesn't grow with the run.

Only the trial table has every trial, and it is sent as changes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import (
    checkpoints,
    episodes,
    gpus,
    leaders,
    log,
    memory,
    overview,
    plots,
    resources,
    timeline,
    trials,
)
from trialhead._dashboard.panels.common import NotFoundError, Query
from trialhead._model.secrets import hidden_as_text

__all__ = ["PANELS", "NotFoundError"]

_PANELS: dict[str, Callable[[FollowedRun, Query], dict[str, Any]]] = {
    "head": overview.head,
    "findings": overview.findings,
    "overview": overview.overview,
    "front": leaders.front,
    "curves": plots.curves,
    "trials": trials.trials,
    "trial": trials.trial,
    "curve": plots.curve,
    "parameters": plots.parameters,
    "memory": memory.memory,
    "gpus": gpus.gpus,
    "resources": resources.resources,
    "timeline": timeline.timeline,
    "checkpoints": checkpoints.checkpoints,
    "log": log.log,
    "episodes": episodes.episodes,
    "saved_episodes": episodes.saved_episodes,
}


def _answer(name: str, run: FollowedRun, query: Query) -> dict[str, Any]:
    answer, secrets = _PANELS[name](run, query), run.view.objects.secrets
    # In format 1 a trial's folder may be named after a secret, and so may every path in it.
    if secrets and any(secrets.redact(job.folder) != job.folder for job in run.view.all_jobs):
        return dict(hidden_as_text(secrets.redact_values(answer)))
    return answer


PANELS = {name: partial(_answer, name) for name in _PANELS}

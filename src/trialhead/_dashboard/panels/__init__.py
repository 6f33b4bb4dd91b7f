"""The data behind each part of the page: plain JSON, of a size that doesn't grow with the run.

Only the trial table has every trial, and it is sent as changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import (
    checkpoints,
    curves,
    episodes,
    log,
    memory,
    overview,
    parameters,
    resources,
    timeline,
    trials,
)
from trialhead._dashboard.panels.common import NotFoundError, Query

__all__ = ["PANELS", "NotFoundError"]

PANELS: dict[str, Callable[[FollowedRun, Query], dict[str, Any]]] = {
    "head": overview.head,
    "findings": overview.findings,
    "overview": overview.overview,
    "curves": curves.curves,
    "trials": trials.trials,
    "trial": trials.trial,
    "parameters": parameters.parameters,
    "memory": memory.memory,
    "resources": resources.resources,
    "timeline": timeline.timeline,
    "checkpoints": checkpoints.checkpoints,
    "log": log.log,
    "episodes": episodes.episodes,
}

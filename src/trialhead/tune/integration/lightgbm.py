"""Reports LightGBM's rounds to Tune."""

from __future__ import annotations

from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead.train.lightgbm import RayTrainReportCallback
from trialhead.tune.context import report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(RayTrainReportCallback):
    """Reports each round of a trial, with the arguments of `train.lightgbm.RayTrainReportCallback`."""

    def _report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None) -> None:
        report(metrics, checkpoint=checkpoint)


class TuneReportCallback:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise DeprecationWarning("TuneReportCallback is gone. Use TuneReportCheckpointCallback.")

"""Reports LightGBM's rounds to Tune."""

from __future__ import annotations

from typing import Any

from trialhead.train.lightgbm import RayTrainReportCallback
from trialhead.tune.integration._boosting import ReportsToTune

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]


class TuneReportCheckpointCallback(ReportsToTune, RayTrainReportCallback):
    """Reports each round of a trial, with the arguments of `train.lightgbm.RayTrainReportCallback`."""


class TuneReportCallback:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise DeprecationWarning("TuneReportCallback is gone. Use TuneReportCheckpointCallback.")

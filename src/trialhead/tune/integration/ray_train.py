"""Passes a trainer's reports on to the Tune trial that fits it."""

from __future__ import annotations

from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._worker import session
from trialhead.train.config import TrainRunContext, UserCallback
from trialhead.tune.context import report

__all__ = ["CHECKPOINT_PATH_KEY", "TuneReportCallback"]

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Reports rank 0's metrics, with the checkpoint's path as `checkpoint_path`. No file is stored twice."""

    def __init__(self) -> None:
        if session.current() is None:
            raise RuntimeError("TuneReportCallback must be created inside the function that a Tuner runs.")

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        report({**metrics[0], **({CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {})})

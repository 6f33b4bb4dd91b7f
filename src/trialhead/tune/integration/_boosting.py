"""Sends XGBoost's and LightGBM's rounds to Tune."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._worker import session
from trialhead.tune.context import report
from trialhead.tune.trainable._programs import FunctionProgram


class ReportsToTune:
    def _report(
        self, metrics: dict[str, Any], checkpoint: Checkpoint | None, if_last: Callable[[str], object] | None
    ) -> None:
        active = session.current()
        if active and isinstance(active.program, FunctionProgram):
            active.program.report(active, metrics, checkpoint, if_last)
        else:
            report(metrics, checkpoint=checkpoint)

"""Passes a trainer's reports on to the Tune trial that fits it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._model.messages import Redo
from trialhead._worker import session
from trialhead.train.config import TrainRunContext, UserCallback, _EarlierReport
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
        if trial := session.current():
            trial.runs_passed_on.add(run_context.run_id)
        report({**metrics[0], **({CHECKPOINT_PATH_KEY: checkpoint.path} if checkpoint else {})})

    def _before_redo(self, run_context: TrainRunContext, reports: int) -> None:
        if trial := session.current():
            trial.link.tell(Redo(reports))

    def _after_resume(self, run_context: TrainRunContext, earlier: Iterable[_EarlierReport]) -> None:
        """Reports again the rows that a retry of the trial dropped, and that its trainer won't redo."""
        trial = session.current()
        since = trial.launch.resume.rows_dropped_after if trial else None
        if trial is None or since is None or run_context.run_id in trial.runs_passed_on:
            return
        for each in earlier:
            if each.t > since:
                trial.count_time(each.step_s)
                self.after_report(run_context, each.metrics, each.checkpoint)

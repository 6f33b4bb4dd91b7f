from __future__ import annotations

import time
from typing import TYPE_CHECKING

from trialhead._exporters.tensorboard import EventFile, Point
from trialhead._model.values import Values
from trialhead.tune.logger.logger import FileLoggerCallback, as_values, fetch_earlier

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

__all__ = ["TBXLoggerCallback"]


class TBXLoggerCallback(FileLoggerCallback):
    """Writes TensorBoard's files. Every run does so anyway; pass a subclass to change what goes in."""

    _built_in_view = "tensorboard"

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._open(trial).append([], finished_with=as_values(trial._run.objects.hide(trial.config)))
        super().log_trial_end(trial, failed)

    def _open(self, trial: Trial) -> EventFile:
        run = trial._run
        events = EventFile(trial.local_path, trial._job.submitted_at, run.state.spec.delimiter, run.objects)
        fetch_earlier(trial, events.name)
        events.resume()
        return events

    def _append(self, writer: EventFile, trial: Trial, result: Values) -> None:
        job = trial._job
        number = job.last_row.report.iteration if job.row_count else 0
        writer.append([Point(time.time(), len(job.attempts), number, result)])

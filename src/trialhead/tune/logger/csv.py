from __future__ import annotations

from typing import TYPE_CHECKING

from trialhead._exporters.rows import CsvTable
from trialhead.tune.logger.logger import FileLoggerCallback, fetch_earlier, first_redone_iteration

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

__all__ = ["CSVLoggerCallback"]


class CSVLoggerCallback(FileLoggerCallback):
    """Writes progress.csv. Every run does so anyway; pass a subclass to change what goes in."""

    _built_in_view = "csv"

    def _open(self, trial: Trial) -> CsvTable:
        table = CsvTable(trial.local_path, trial._run.state.spec.delimiter)
        fetch_earlier(trial, "progress.csv")
        table.resume(first_redone_iteration(trial))
        return table

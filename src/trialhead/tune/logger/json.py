from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trialhead._exporters.job_files import write_params_pickle
from trialhead._exporters.rows import JsonLines, write_params_json
from trialhead.tune.logger.logger import FileLoggerCallback, as_values, fetch_earlier, first_redone_iteration

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

__all__ = ["JsonLoggerCallback"]


class JsonLoggerCallback(FileLoggerCallback):
    """Writes result.json and the params files. Every run does so anyway; pass a subclass to change them."""

    _built_in_view = "json"

    def log_trial_start(self, trial: Trial) -> None:
        self.update_config(trial, trial.config)

    def update_config(self, trial: Trial, config: dict[str, Any]) -> None:
        """Writes the trial's params files anew.

        Args:
            config: What to write. Its secrets are hidden.
        """
        hidden = trial._run.objects.hide(config)
        write_params_json(trial.local_path, as_values(hidden))
        write_params_pickle(trial._run.objects, trial.local_path, hidden)

    def _open(self, trial: Trial) -> JsonLines:
        lines = JsonLines(trial.local_path)
        fetch_earlier(trial, "result.json")
        lines.resume(first_redone_iteration(trial))
        return lines

"""The base of the callbacks that log results."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from trialhead._core.rows import result_of
from trialhead._exporters.files import write_to
from trialhead._exporters.rows import to_json
from trialhead._model.capture import capture, short_repr
from trialhead._model.values import Opaque, Values
from trialhead.tune.callback import Callback

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

__all__ = ["LoggerCallback", "pretty_print"]


class LoggerCallback(Callback):
    """A `Callback` with simpler hooks, for sending results somewhere."""

    def log_trial_start(self, trial: Trial) -> None:
        """A trial starts, or starts again."""

    def log_trial_restore(self, trial: Trial) -> None:
        """A trial goes on from a checkpoint."""

    def log_trial_save(self, trial: Trial) -> None:
        """A trial has stored a checkpoint."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """A trial has reported."""

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """A trial has ended.

        Args:
            failed: Whether it ended with an error.
        """

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        trial.init_local_path()
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


class FileLoggerCallback(LoggerCallback):
    """The base of the loggers that stand in for one of the built-in views."""

    _built_in_view: str

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_open_writers"}

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        # Not made in `__init__`, which subclasses often leave uncalled.
        writers = vars(self).setdefault("_open_writers", {})
        attempt, writer = writers.get(trial, (None, None))
        if attempt != len(trial._job.attempts):
            writer = self._open(trial)
            writers[trial] = (len(trial._job.attempts), writer)
        objects = trial._run.objects
        if objects.secrets:
            result = {**result, "config": objects.hide(result["config"])} if "config" in result else result
            result = objects.secrets.redact_values(as_values(result))
        self._append(writer, trial, as_values(result))

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        vars(self).get("_open_writers", {}).pop(trial, None)

    def _open(self, trial: Trial) -> Any:
        raise NotImplementedError

    def _append(self, writer: Any, trial: Trial, result: Values) -> None:
        writer.append([result])


def as_values(values: Mapping[Any, Any]) -> Values:
    return dict(capture(dict(values), lambda other: Opaque(short_repr(other))))


def fetch_earlier(trial: Trial, name: str) -> None:
    """Brings a file back from remote storage, so that an upload won't replace an earlier driver's rows."""
    local, stored = os.path.join(trial.local_path, name), f"{trial._job.folder}/{name}"
    if len(trial._job.attempts) > 1 and not os.path.exists(local) and trial._run.storage.exists(stored):
        write_to(local, trial._run.storage.read(stored))


def first_redone_iteration(trial: Trial) -> float:
    """The live attempt replaces the rows from this `training_iteration` on."""
    job, attempt = trial._job, trial._job.attempts[-1]
    rows = trial._run.rows(job) if attempt.reports > 1 else [job.last_row] if attempt.reports else []
    first = next((row for row in rows if row.attempt.number == attempt.number), None)
    iteration = result_of(trial._run.state, job, first)["training_iteration"] if first else None
    return iteration if isinstance(iteration, (int, float)) else math.inf


def pretty_print(result: Mapping[str, Any], exclude: Collection[str] | None = None) -> str:
    """The result as indented `key: value` lines, without its config and empty values.

    Args:
        result: A trial's result.
        exclude: More keys to leave out.
    """
    hidden = {"config", "hist_stats", *(exclude or ())}
    shown = {key: value for key, value in result.items() if key not in hidden and value is not None}
    return "".join(_lines(as_values(shown), ""))


def _lines(values: Values, indent: str) -> Iterator[str]:
    for key in sorted(values, key=str):
        value = values[key]
        if isinstance(value, dict) and value:
            yield f"{indent}{key}:\n"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, str) and value.isprintable():
            yield f"{indent}{key}: {value}\n"
        else:
            yield f"{indent}{key}: {to_json(value)}\n"

"""Reports a Lightning trainer's metrics and checkpoints to Tune."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._model.checks import check_choice, check_folder_name
from trialhead.train._frameworks import MetricNames, metric_names
from trialhead.train.lightning._base_callback import ScoreTracker, ends_epoch
from trialhead.train.lightning._library import pl
from trialhead.tune.context import report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]

# Saving a checkpoint calls the two checkpoint hooks, so a report from inside them would never end.
_HOOKS = [n[3:] for n in vars(pl.Callback) if n.startswith("on_") and not n.endswith("_checkpoint")]
# The module logs in these hooks after the callbacks have run, so the report waits for the next one.
_LATER = {"validation_epoch_end": "validation_end", "test_epoch_end": "test_end"}
_FIRST_WITH_HANDLER = ("sanity_check_start", "train_start")  # After Lightning has set its own for SIGTERM.


class TuneReportCheckpointCallback(ScoreTracker):
    """Reports a Lightning trainer's logged metrics to Tune, each time with a checkpoint.

    Metrics that were logged for earlier weights are left out. Nothing is reported in the sanity check.

    Args:
        metrics: Which to report. A dict maps your names to the logged ones.
        filename: The name of Lightning's checkpoint in the reported folder.
        save_checkpoints: False reports only the metrics.
        on: When to report: one or more of Lightning's hooks, without their `on_`.
    """

    def __init__(
        self,
        metrics: MetricNames = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        super().__init__()
        self._names, self._filename = metric_names(metrics), check_folder_name("filename", filename)
        hooks = [on] if isinstance(on, str) else list(on)
        for hook in hooks:
            check_choice("on", hook, _HOOKS)
        self._saves, self._on = save_checkpoints, {_LATER.get(hook, hook) for hook in hooks}
        self._waiting: Callable[[], None] | None = None  # The report of the validation that ends an epoch.
        self._validated = False  # Since the last report from another hook.
        self._on_sigterm: Any = None

    def setup(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if self._saves and "exception" not in self._on and trainer.state.fn == "fit":
            self._on_sigterm = signal.getsignal(signal.SIGTERM)

    def _take_sigterm_back(self) -> None:
        """Puts our SIGTERM handler back. Lightning's ends the trial before it can store a checkpoint."""
        handler, self._on_sigterm = self._on_sigterm, None
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def _validation_ended(self, trainer: pl.Trainer) -> None:
        self._validated = True
        if "validation_end" not in self._on:
            return
        saved = self._save(trainer)
        if ends_epoch(trainer):  # The epoch's own metrics are yet to be logged.
            self._waiting = partial(self._report, trainer, saved)
        else:
            self._report(trainer, saved)

    def _epoch_ended(self, trainer: pl.Trainer) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting:
            waiting()
        if "train_epoch_end" in self._on:
            self._handle(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *args: Any) -> None:
        """Reports after the module's own hook, which follows all callbacks and may log scores."""
        if "train_batch_end" not in self._on:
            return
        theirs = pl_module.on_train_batch_end

        def then_report(*args: Any) -> None:
            vars(pl_module).pop("on_train_batch_end", None)
            theirs(*args)
            self._handle(trainer)

        pl_module.on_train_batch_end = then_report

    def _handle(self, trainer: pl.Trainer) -> None:
        latest = self._chosen({name: value.item() for name, value in trainer.callback_metrics.items()})
        current = self._chosen(self._current_scores(trainer))
        validated, self._validated = self._validated, False
        if validated and latest.keys() != current.keys():
            # Training went on after that validation. The run needs its scores, but these weights have none.
            report(latest)
            if saved := self._save(trainer):
                with saved as folder:
                    report({}, checkpoint=Checkpoint.from_directory(folder))
        else:
            self._report(trainer, self._save(trainer) if current else None)

    def _chosen(self, logged: dict[str, Any]) -> dict[str, Any]:
        chosen = {ours: logged[theirs] for ours, theirs in self._names.items() if theirs in logged}
        return chosen if self._names else logged

    def _save(self, trainer: pl.Trainer) -> tempfile.TemporaryDirectory[str] | None:
        if not self._saves:
            return None
        saved = tempfile.TemporaryDirectory()
        trainer.save_checkpoint(os.path.join(saved.name, self._filename))
        return saved

    def _report(self, trainer: pl.Trainer, saved: tempfile.TemporaryDirectory[str] | None) -> None:
        logged = list(trainer.callback_metrics)
        if missing := [name for name in self._names.values() if name not in logged]:
            warnings.warn(f"metrics names {missing}, but only {logged} are logged so far.", stacklevel=1)
        with saved or contextlib.nullcontext() as folder:
            if metrics := self._chosen(self._current_scores(trainer)):
                report(metrics, checkpoint=Checkpoint.from_directory(folder) if folder else None)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports a Lightning trainer's logged metrics to Tune, without checkpoints.

    Args:
        metrics: Which to report. A dict maps your names to the logged ones.
        on: When to report: one or more of Lightning's hooks, without their `on_`.
    """

    def __init__(self, metrics: MetricNames = None, on: str | Sequence[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)


def _hook(name: str) -> Callable[..., None]:
    def hook(self: TuneReportCheckpointCallback, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if name in _FIRST_WITH_HANDLER:
            self._take_sigterm_back()
        if name in self._on and not trainer.sanity_checking:
            self._handle(trainer)
        getattr(ScoreTracker, f"on_{name}")(self, trainer, *args, **kwargs)

    return hook


for _name in set(_HOOKS) - {"validation_end", "train_epoch_end", "train_batch_end"}:
    setattr(TuneReportCheckpointCallback, f"on_{_name}", _hook(_name))

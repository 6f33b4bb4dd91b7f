"""Calls the user's callbacks and progress reporter, and keeps the callbacks' state for a restore."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialhead._driver.run import RunView
from trialhead._model import commands as cmd
from trialhead._model.secrets import hidden_as_text
from trialhead._worker.metrics import Capture
from trialhead.tune._sweep.settings import Settings
from trialhead.tune.callback import Callback
from trialhead.tune.experiment.trial import HIDES_SECRETS

SAVE_INTERVAL_S = 1.0


class Hooks:
    def __init__(self, run: RunView, settings: Settings, trials: Any) -> None:
        self._run, self._settings, self._trials = run, settings, trials
        self._callbacks = settings.callbacks
        self._reporter = settings.run.progress_reporter
        self._iteration = 0
        self._saved_at = 0.0
        self._begun = False

    def __bool__(self) -> bool:
        """Whether there is anyone to call. Callbacks hear nothing of what a restore replays."""
        return self._begun and bool(self._callbacks)

    def begin(self, planned: int | None) -> None:
        settings = self._settings
        for index, callback in enumerate(self._callbacks):
            if getattr(type(callback), "_takes_note", False):  # A tracker's errors are warnings of the run.
                vars(callback)["_note"] = self._note
            callback.setup(
                stop=settings.run.stop, num_samples=settings.tune.num_samples, total_num_samples=planned
            )
            if saved := self._run.state.plugins.get(self._key(index)):
                callback.set_state(self._run.objects.revive(saved["state"]))
        if self._reporter:
            self._reporter.setup(
                start_time=self._run.now(), total_samples=planned, metric=settings.metric, mode=settings.mode
            )
        self._begun = True
        self.call("on_step_begin")

    def call(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            method, given = getattr(callback, hook), {"iteration": self._iteration, **arguments}
            if not self._is_denied_secrets(callback):
                method(trials=self._trials, **given)
                continue
            with self._hiding_secrets():
                if "result" in given:
                    given["result"] = self._without_secrets(given["result"])
                method(trials=self._trials, **given)

    def next_step(self) -> cmd.Commands:
        if not (self._callbacks or self._reporter):
            return
        self.call("on_step_end")
        self._iteration += 1
        self._report(done=False)
        if self._callbacks and self._run.reactor.now() - self._saved_at > SAVE_INTERVAL_S:
            yield from self.save_states()
        self.call("on_step_begin")

    def end(self) -> cmd.Commands:
        if self._begun:
            self.call("on_step_end")
            yield from self.save_states()
            self._report(done=True)
            if self._callbacks:
                self._run.write_files()
            for callback in self._callbacks:
                with self._hiding_secrets(self._is_denied_secrets(callback)):
                    callback.on_experiment_end(trials=self._trials)

    def save_states(self) -> cmd.Commands:
        self._saved_at = self._run.reactor.now()
        for index, callback in enumerate(self._callbacks):
            if (state := callback.get_state()) is not None:
                capture = Capture()
                saved = {"state": capture(state)}
                if saved != self._run.state.plugins.get(self._key(index)):
                    for digest, pickled in capture.value_files.items():
                        self._run.objects.add_file(digest, pickled)
                    yield cmd.SaveState(self._key(index), saved)

    def _note(self, severity: Any, kind: str, message: str, **facts: Any) -> None:
        self._run.issue(cmd.Note(severity, kind, message, facts=facts))

    def _report(self, done: bool) -> None:
        if self._reporter and self._reporter.should_report(self._trials, done=done):
            with self._hiding_secrets(bool(self._run.objects.secrets)):
                self._reporter.report(self._trials, done, self._settings.scheduler.debug_string())

    def _is_denied_secrets(self, callback: Callback) -> bool:
        """Our own loggers hide them themselves, and must know them to check the files that they upload."""
        if not self._run.objects.secrets:
            return False
        from trialhead.tune.logger.logger import FileLoggerCallback, LoggerCallback

        is_ours = isinstance(callback, FileLoggerCallback) or hasattr(callback, "_drops_own_secret")
        return isinstance(callback, LoggerCallback) and not is_ours

    @contextmanager
    def _hiding_secrets(self, hides: bool = True) -> Iterator[None]:
        token = HIDES_SECRETS.set(hides)
        try:
            yield
        finally:
            HIDES_SECRETS.reset(token)

    def _without_secrets(self, result: dict[str, Any]) -> dict[str, Any]:
        objects = self._run.objects
        hidden = {**result, "config": objects.hide(result.get("config"))}
        return dict(hidden_as_text(objects.secrets.redact_values(hidden)))

    def _key(self, index: int) -> str:
        """By class and place among its kind, so that adding another callback doesn't mix up states."""
        kind = type(self._callbacks[index])
        return f"callback/{kind.__name__}/{sum(type(other) is kind for other in self._callbacks[:index])}"

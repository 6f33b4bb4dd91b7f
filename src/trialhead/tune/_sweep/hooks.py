"""Calls the user's callbacks and progress reporter, and keeps the callbacks' state for a restore."""

from __future__ import annotations

import time
from typing import Any

from trialhead._driver.run import Run
from trialhead._model import events as ev
from trialhead._worker.metrics import Capture
from trialhead.tune._sweep.settings import Settings

SAVE_INTERVAL_S = 1.0


class Hooks:
    def __init__(self, run: Run, settings: Settings, trials: Any) -> None:
        self._run, self._settings, self._trials = run, settings, trials
        self._callbacks = settings.callbacks
        self._reporter = settings.run.progress_reporter
        self._iteration = 0
        self._saved_at = 0.0
        self._begun = False

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def begin(self, planned: int | None) -> None:
        settings = self._settings
        for index, callback in enumerate(self._callbacks):
            if getattr(
                type(callback), "_takes_note", False
            ):  # A tracker's, whose errors are warnings of the run.
                vars(callback)["_note"] = self._run.note
            callback.setup(
                stop=settings.run.stop, num_samples=settings.tune.num_samples, total_num_samples=planned
            )
            if saved := self._run.state.plugins.get(self._key(index)):
                callback.set_state(self._run.objects.revive(saved["state"]))
        if self._reporter:
            self._reporter.setup(
                start_time=time.time(), total_samples=planned, metric=settings.metric, mode=settings.mode
            )
        self._begun = True
        self.call("on_step_begin")

    def call(self, hook: str, **arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(iteration=self._iteration, trials=self._trials, **arguments)

    def next_step(self) -> None:
        self.call("on_step_end")
        self._iteration += 1
        self._report(done=False)
        if self._callbacks and time.monotonic() - self._saved_at > SAVE_INTERVAL_S:
            self.save_states()
        self.call("on_step_begin")

    def end(self) -> None:
        if self._begun:
            self.call("on_step_end")
            self.save_states()
            self._report(done=True)
            if self._callbacks:
                self._run.write_files()
            for callback in self._callbacks:
                callback.on_experiment_end(trials=self._trials)

    def save_states(self) -> None:
        self._saved_at = time.monotonic()
        for index, callback in enumerate(self._callbacks):
            if (state := callback.get_state()) is not None:
                capture = Capture()
                saved = {"state": capture(state)}
                if saved != self._run.state.plugins.get(self._key(index)):
                    for digest, pickled in capture.pickles.items():
                        self._run.objects.add_pickle(digest, pickled)
                    self._run.record(ev.PluginSaved(time.time(), self._key(index), saved))

    def _report(self, done: bool) -> None:
        if self._reporter and self._reporter.should_report(self._trials, done=done):
            self._reporter.report(self._trials, done, self._settings.scheduler.debug_string())

    def _key(self, index: int) -> str:
        """By class and place among its kind, so that adding another callback doesn't mix up states."""
        kind = type(self._callbacks[index])
        return f"callback/{kind.__name__}/{sum(type(other) is kind for other in self._callbacks[:index])}"

"""The base of the trackers' callbacks, which turns a tracker's errors into warnings."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from trialhead._model.secrets import Secrets
from trialhead._model.units import count_of
from trialhead.air.integrations._calls import BackgroundCalls, Call
from trialhead.air.integrations._shared import describe
from trialhead.tune.logger import LoggerCallback

if TYPE_CHECKING:
    from trialhead.tune.experiment.trial import Trial

_SAFE = "The run's own folder has all results."


class TrackerCallback(LoggerCallback):
    _tracker: ClassVar[str]
    _drops_own_secret = True  # So a restore needn't be given it again.
    _takes_note = True  # So a sweep sets `_note` to its run's.
    _note: Callable[..., None] | None = None
    _calls: BackgroundCalls | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the tracker's own secret."""
        left_out = self._of_one_fit()
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return state | dict.fromkeys({"_token", "_api_key"}.intersection(state))

    def _of_one_fit(self) -> dict[str, Any]:
        errors: dict[str, Any] = {"_note": self._note, "_untold": deque(), "_failed": Counter()}
        return errors | {"_calls": None, "_secrets": Secrets()}

    def setup(self, *args: Any, **kwargs: Any) -> None:
        self._secrets: Secrets
        self._untold: deque[tuple[str, str]]  # The journal takes notes on the driver's thread only.
        self._failed: Counter[tuple[str, type]]
        vars(self).update(self._of_one_fit())
        self._calls = BackgroundCalls(f"trialhead-{self._tracker}")

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        with self._guarded("start the run", trial):
            super().on_trial_start(iteration, trials, trial, **info)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        with self._guarded("log a result", trial):
            super().on_trial_result(iteration, trials, trial, result, **info)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        with self._guarded("upload a checkpoint", trial):
            super().on_trial_save(iteration, trials, trial, **info)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._tell()

    def _later(
        self, action: str, trial: object, function: Callable[..., Any], *args: Any, is_upload: bool = False
    ) -> None:
        if self._calls is None:
            raise RuntimeError("Call setup() before the callback's other methods, as a Tuner does.")
        on_error = functools.partial(self._on_error, action, str(trial))
        self._calls.add(Call(functools.partial(function, *args), on_error, is_upload))

    def _finish(self, advice: str, timeout: float = math.inf, patience: float = math.inf) -> None:
        if self._calls is None:
            return
        if left := self._calls.finish(timeout, patience):
            self._warn(f"{self._tracker} lacks {count_of(left, 'call')}: {advice} {_SAFE}")
        if self._failed.total() > len(self._failed):
            self._warn(f"In all, {self._failed.total()} calls to {self._tracker} failed. {_SAFE}")
        self._tell()

    @contextlib.contextmanager
    def _guarded(self, action: str, trial: Trial) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._calls is None:
                raise
            self._on_error(action, str(trial), error)

    def _on_error(self, action: str, trial: str, error: BaseException) -> None:
        if (action, type(error)) not in self._failed:
            self._warn(f"{self._tracker} failed to {action} of {trial}: {describe(error)}\n{_SAFE}")
        self._failed[action, type(error)] += 1

    def _warn_of_withheld(self, name: str) -> None:
        message = f"{name} holds a secret of the config, so {self._tracker} did not get it. Save it without."
        self._warn(message, "tracker-withheld-file")

    def _warn(self, message: str, code: str = "tracker-error") -> None:
        self._untold.append((code, self._secrets.redact(message)))

    def _tell(self) -> None:
        while self._calls and self._untold:
            code, message = self._untold.popleft()
            if self._note:
                self._note("warning", code, message, tracker=self._tracker)
            else:
                logging.getLogger("trialhead").warning(message)

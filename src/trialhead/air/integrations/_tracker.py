"""What the trackers' integrations share: a tracker's errors become warnings, and it never gets a secret."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import mmap
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from trialhead._model.secrets import Secrets
from trialhead._model.units import count_of
from trialhead._worker import session
from trialhead.air.integrations._calls import BackgroundCalls, Call
from trialhead.tune.logger import LoggerCallback

if TYPE_CHECKING:
    from trialhead._model.messages import Launch
    from trialhead.tune.experiment.trial import Trial

_RESULTS_ARE_KEPT = "The run's own folder has all results."


class TrackerCallback(LoggerCallback):
    """Calls its tracker on a background thread, and turns that tracker's errors into warnings of the run."""

    _tracker: ClassVar[str]
    _drops_own_secret = True  # So a restore needn't be given it again.
    _takes_note = True  # So a sweep sets `_note` to its run's.
    _note: Callable[..., None] | None = None
    _calls: BackgroundCalls | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the tracker's own secret."""
        left_out = self._per_fit_state()
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        return state | dict.fromkeys({"_token", "_api_key"}.intersection(state))

    def _per_fit_state(self) -> dict[str, Any]:
        """The attributes that each `fit()` starts afresh, and that are never pickled."""
        errors: dict[str, Any] = {"_note": self._note, "_warnings": deque(), "_failed": Counter()}
        return errors | {"_calls": None, "_secrets": Secrets()}

    def setup(self, *args: Any, **kwargs: Any) -> None:
        self._secrets: Secrets
        self._warnings: deque[tuple[str, str]]  # The journal takes notes on the driver's thread only.
        self._failed: Counter[tuple[str, type]]
        vars(self).update(self._per_fit_state())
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
        self._flush_warnings()

    def _in_background(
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
            self._warn(f"{self._tracker} lacks {count_of(left, 'call')}: {advice} {_RESULTS_ARE_KEPT}")
        if self._failed.total() > len(self._failed):
            self._warn(f"In all, {self._failed.total()} calls to {self._tracker} failed. {_RESULTS_ARE_KEPT}")
        self._flush_warnings()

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
            self._warn(
                f"{self._tracker} failed to {action} of {trial}: {describe(error)}\n{_RESULTS_ARE_KEPT}"
            )
        self._failed[action, type(error)] += 1

    def _warn_of_withheld(self, name: str) -> None:
        message = f"{name} holds a secret of the config, so {self._tracker} did not get it. Save it without."
        self._warn(message, "tracker-withheld-file")

    def _warn(self, message: str, code: str = "tracker-error") -> None:
        self._warnings.append((code, self._secrets.redact(message)))

    def _flush_warnings(self) -> None:
        while self._calls and self._warnings:
            code, message = self._warnings.popleft()
            if self._note:
                self._note("warning", code, message, tracker=self._tracker)
            else:
                logging.getLogger("trialhead").warning(message)


def current_launch() -> Launch | None:
    """The attempt that this process runs, if it is a trial or a training worker."""
    active = session.current()
    return active.launch if active else None


def is_restart(trial: Trial) -> bool:
    """Whether it had an attempt before the one that runs now, if one does."""
    return len(trial._job.attempts) > (trial._job.live is not None)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def warn_of_failed_start(tracker: str, error: Exception, secrets: Secrets) -> NoOpTracker:
    """Lets training go on without a tracker that failed to start. Outside a run, raises the error."""
    if (active := session.current()) is None or getattr(active.program, "runs_in_caller", False):
        raise error
    message = f"{tracker} failed to start a run, so training goes on without it: {describe(error)}"
    active.note("warning", "tracker-error", secrets.redact(message), tracker=tracker)
    return NoOpTracker()


def holds_secret(path: str, secrets: Secrets) -> bool:
    if not secrets.texts or not os.path.getsize(path):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(text.encode(errors="replace")) >= 0 for text in secrets.texts)


def copy_without_secrets(path: str, target: str, secrets: Secrets) -> bool:
    """Copies a text file with its secrets hidden. For any other file, copies nothing and returns False."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            text = file.read()
    except UnicodeDecodeError:
        return False
    if "\0" in text:
        return False
    with open(target, "w", encoding="utf-8", newline="") as file:
        file.write(secrets.redact(text))
    return True


class NoOpTracker:
    """Stands in for a tracker where nothing is logged. It takes any call, and does nothing."""

    def __getattr__(self, name: str) -> NoOpTracker:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoOpTracker:
        return self

    def __getitem__(self, key: Any) -> NoOpTracker:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())

    def __enter__(self) -> NoOpTracker:
        return self

    def __exit__(self, *error: object) -> None:
        pass

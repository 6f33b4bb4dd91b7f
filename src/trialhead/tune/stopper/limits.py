"""Stoppers that spend a budget of results or of time."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

from trialhead.tune.stopper.stopper import Stopper, is_number


class MaximumIterationStopper(Stopper):
    """Stops each trial after a number of results.

    Args:
        max_iter: That number.
    """

    def __init__(self, max_iter: int) -> None:
        if not (is_number(max_iter) and max_iter >= 1):
            raise ValueError(
                f"MaximumIterationStopper got max_iter={max_iter!r}. Use a number of at least 1."
            )
        self._max_iter = max_iter
        self._results_seen: dict[str, int] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        seen = self._results_seen[trial_id] = self._results_seen.get(trial_id, 0) + 1
        return seen >= self._max_iter

    def _describe(self) -> str:
        return f"MaximumIterationStopper(max_iter={self._max_iter})"


class TimeoutStopper(Stopper):
    """Stops the whole run after a time.

    The clock starts with the run. After a restore, the time in which trials ran before still counts, to about
    a second, and the time in between does not.

    Args:
        timeout: Seconds, or a `timedelta`.
    """

    def __init__(self, timeout: float | timedelta) -> None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not (is_number(seconds) and seconds > 0):
            raise ValueError(f"TimeoutStopper got timeout={timeout!r}. Use seconds above 0, or a timedelta.")
        self._timeout_s = float(seconds)
        self._built_at = int(time.time())
        self._started: float | None = None
        self._spent_earlier_s = 0.0
        self._counted_until = 0.0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        reported_at = result.get("timestamp", self._built_at)
        if self._counted_until < reported_at < self._built_at:  # A restore is repeating an old result.
            attempt_started = reported_at - result.get("time_since_restore", 0)
            self._spent_earlier_s += reported_at - max(attempt_started, self._counted_until)
            self._counted_until = reported_at
        return False

    def stop_all(self) -> bool:
        if self._started is None:
            self._started = time.monotonic()
        return self._spent_earlier_s + time.monotonic() - self._started >= self._timeout_s

    def _describe(self) -> str:
        return f"TimeoutStopper(timeout={self._timeout_s:g})"

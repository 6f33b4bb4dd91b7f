"""A limit on calls that can't be interrupted, such as joining a cluster or reading a dead mount."""

from __future__ import annotations

import threading
from collections.abc import Callable

from trialhead._doctor.check import Check

GRACE_S = 5.0  # So that a wait with a limit of its own ends first, and says more.


class Deadline:
    """Calls `on_overdue`, from another thread, if a step outlasts the limit."""

    def __init__(self, seconds: float, on_overdue: Callable[[Check], None]) -> None:
        self.seconds, self._on_overdue = seconds, on_overdue
        self._timer: threading.Timer | None = None

    def begin(self, kind: str, doing: str, fix: str = "") -> None:
        self.cancel()
        detail = self.overdue(f"Still {doing}", fix)
        self._timer = threading.Timer(
            self.seconds + GRACE_S, self._on_overdue, [Check(kind, "failed", detail)]
        )
        self._timer.daemon = True
        self._timer.start()

    def overdue(self, what: str, fix: str = "") -> str:
        return f"{what} after {self.seconds:g} s. {fix}".rstrip() + " To wait longer, raise --timeout."

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

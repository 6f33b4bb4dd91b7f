"""A check's outcome, and the limit on how long one may take."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

Status = Literal["ok", "warning", "failed"]
GRACE_S = 5.0  # So that a wait with a limit of its own ends first, and says more.


class Check(Struct, frozen=True):
    kind: str
    status: Status  # Only "failed" would stop a run.
    detail: str
    node: str | None = None

    @property
    def name(self) -> str:
        return f"{self.kind} on {self.node}" if self.node else self.kind


def format_time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


class Deadline:
    """For steps that can't be interrupted. Calls `on_overdue` from another thread if one takes too long."""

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

"""One thing that was checked, and how it turned out."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Status = Literal["ok", "warning", "failed"]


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

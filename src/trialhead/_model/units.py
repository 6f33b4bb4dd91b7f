"""Numbers and lists as people read them."""

from __future__ import annotations

import time
from collections.abc import Sequence


def format_number(number: float) -> str:
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e9 else f"{number:.4g}"


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.3g} {unit}" if size / scale < 999.5 else f"{size / scale:.0f} {unit}"
    return f"{size:.0f} bytes"


def format_amount(resource: str, amount: float) -> str:
    return f"{format_bytes(amount)} of memory" if resource == "memory" else f"{amount:g} {resource}"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def format_moment(t: float | None) -> str:
    """In UTC, as in a store's access logs."""
    return "an unknown time" if t is None else time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(t))


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(items: Sequence[str], limit: int = 3, total: int | None = None) -> str:
    """As in "a, b and 4 more". `total` is for when `items` are only the first few."""
    total = len(items) if total is None else total
    shown = [*items[:limit], f"{total - limit:,} more"] if total > limit else list(items)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))

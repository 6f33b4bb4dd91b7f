"""What users set through the environment."""

from __future__ import annotations

import math
import os


def variable(*names: str) -> str | None:
    """The first of these that is set and not empty."""
    return next(filter(None, map(os.environ.get, names)), None)


def seconds_from_environment(name: str, default: float, at_least: float = 0.0) -> float:
    text = os.environ.get(name)
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if not at_least <= seconds < math.inf:
        raise ValueError(f"{name} is {text!r}. Set it to a number of seconds, {at_least:g} or more.")
    return seconds

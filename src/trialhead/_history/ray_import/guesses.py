"""Infers from the trials what Ray keeps only in pickles: the mode and the search space."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median
from typing import Any

from trialhead._history.ray_import.trials import RayTrial
from trialhead._model.metric_names import usual_mode
from trialhead._model.specs import Mode
from trialhead._model.values import Values, is_number, lookup

MIN_VALUES_OF_A_RANGE = 8


def guess_mode(metric: str, trials: Sequence[RayTrial]) -> tuple[Mode | None, str]:
    """With a sentence that says how."""
    curves = [[it for row in trial.rows if is_number(it := lookup(row, metric))] for trial in trials]
    longest = max(curves, key=len, default=[])
    cut = [
        it
        for it, trial in zip(curves, trials, strict=True)
        if trial.was_told_to_stop and 0 < len(it) < len(longest)
    ]
    clues = {
        "its name": usual_mode(metric),
        "how it moves in training": _majority([curve[-1] - curve[0] for curve in curves if curve]),
        "which trials were stopped": _majority([longest[len(curve) - 1] - curve[-1] for curve in cut]),
    }
    clue, mode = next(((clue, mode) for clue, mode in clues.items() if mode), ("", None))
    if mode is None:
        return (
            None,
            f"The folder does not say whether {metric} is to rise or fall. To judge the search, pass --mode.",
        )
    better = "higher" if mode == "max" else "lower"
    return mode, f"A {better} {metric} is taken to be better, from {clue}. If that is wrong, pass --mode."


def _majority(gains: list[float]) -> Mode | None:
    """Each gain is a value that should be the better one, less one that should be the worse."""
    up, down = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    return "max" if up > 4 * down else "min" if down > 4 * up else None


def guess_domain(key: str, values: list[Any]) -> Values:
    if not all(map(is_number, values)) or len(set(values)) < MIN_VALUES_OF_A_RANGE:
        return {"key": key, "kind": "choice", "size": None}
    lower, upper = min(values), max(values)
    log = lower > 0 and upper >= 20 * lower and median(values) < lower + (upper - lower) / 4
    domain = {"key": key, "size": None, "log": log, "inferred": True}
    if all(type(item) is int for item in values):
        return {**domain, "kind": "int", "lower": lower, "upper": upper + 1}
    if not log and 0 < lower < upper / 8:
        lower = 0.0
    unit = 10.0 ** math.floor(math.log10(upper - lower) - 1)
    low_unit = 10.0 ** math.floor(math.log10(lower)) if log else unit
    rounded = (math.floor(lower / low_unit) * low_unit, math.ceil(upper / unit) * unit)
    return {**domain, "kind": "float", "lower": min(lower, rounded[0]), "upper": max(upper, rounded[1])}

"""Reads resource requests as users write them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from trialhead._model.resources import Resources

_SPELLINGS = {"cpu": "CPU", "gpu": "GPU"}


def read_bundle(asked: Any, setting: str) -> Resources:
    if not isinstance(asked, Mapping):
        raise TypeError(f'{setting} got {asked!r}. Give a dict such as {{"cpu": 2, "gpu": 0.5}}.')
    items = [(name, amount) for name, amount in asked.items() if name != "custom_resources"]
    bundle: Resources = {}
    for name, amount in (*items, *(asked.get("custom_resources") or {}).items()):
        name = _SPELLINGS.get(name, name)
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not isinstance(name, str) or not is_number or not 0 <= amount < math.inf or 0 < amount < 1e-4:
            raise ValueError(
                f"{setting} asks for {amount!r} of {name!r}. Give 0, or a number from 0.0001 up."
            )
        if name in bundle:
            raise ValueError(f"{setting} names {name} twice, in {dict(asked)}. Keep one.")
        if name == "GPU" and amount > 1 and amount % 1:
            raise ValueError(f"{setting} asks for {amount} GPU. Give a fraction of one GPU, or whole GPUs.")
        bundle[name] = float(amount)
    return {name: amount for name, amount in bundle.items() if amount}

"""Finds the config key that sets some trials apart from the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trialhead._core.state import Job
from trialhead._diagnose.trials import chosen, thinned
from trialhead._diagnose.wording import value
from trialhead._history.history import History
from trialhead._model.values import is_number

MAX_CHANCE = 0.1  # That some key would split the trials so cleanly by luck.


class Trait(NamedTuple):
    key: str
    condition: str  # Such as "lr >= 0.3".
    also: int  # How many of the others meet it too.
    others: int

    def describe(self, these: int, others_did: str) -> str:
        subject = "It has" if these == 1 else "They all have"
        rest = f"only {self.also:,}" if self.also else "none"
        verb = "do" if self.also > 1 else "does"
        return f"{subject} {self.condition}. Of the {self.others:,} that {others_did}, {rest} {verb}."


def shared_trait(run: History, these: Sequence[Job], others: Sequence[Job]) -> Trait | None:
    inside, outside = ([chosen(run, job) for job in thinned(jobs)] for jobs in (these, others))
    if not inside or not outside:
        return None
    tried = [
        (Trait(str(key), condition, also, len(outside)), looks)
        for key in inside[0]
        for condition, also, looks in _conditions(
            key, [config.get(key) for config in inside], [config.get(key) for config in outside]
        )
    ]
    if not tried:
        return None
    trait, looks = min(tried, key=lambda pair: (pair[0].also, pair[1]))
    size = len(inside)
    chance = math.comb(size + trait.also, size) / math.comb(size + len(outside), size)
    is_only_key = len(inside[0]) == 1 and not trait.also and size > 1 and len(outside) > 1
    telling = chance * looks * len(inside[0]) <= MAX_CHANCE and trait.also <= len(outside) / 4
    return trait if telling or is_only_key else None


def _conditions(key: Any, inside: list[Any], outside: list[Any]) -> Iterator[tuple[str, int, int]]:
    """Each that all of `inside` meet, with how many of `outside` do, and how many like it could be tried."""
    text = repr(inside[0])
    if len(inside) > 1 and all(repr(item) == text for item in inside):
        yield f"{key}={value(inside[0])}", sum(repr(item) == text for item in outside), 1
    if all(map(is_number, (*inside, *outside))):
        low, high = min(inside), max(inside)
        yield f"{key} >= {value(low)}", sum(item >= low for item in outside), 2
        yield f"{key} <= {value(high)}", sum(item <= high for item in outside), 2

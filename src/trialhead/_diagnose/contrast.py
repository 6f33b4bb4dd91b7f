"""Finds the config keys that set some trials apart from the others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from trialhead._core.state import Job
from trialhead._diagnose.trials import chosen, thinned
from trialhead._diagnose.wording import value
from trialhead._history.history import History
from trialhead._model.values import flatten, is_number

MAX_CHANCE = 0.1  # That some key would split the trials so cleanly by luck.
MAX_CONDITIONS = 3
MAX_CHOICES = 4  # In one condition.
MAX_PAIRED = 60


class Trait(NamedTuple):
    condition: str  # Such as "bs=512 and lr >= 0.3".
    also: int  # How many of the others meet it too.
    others: int
    checked: int  # How many of those that have it were looked at.
    is_sample: bool  # Of the others.

    @property
    def is_worth_avoiding(self) -> bool:
        """Whether next to nothing that worked would go with it."""
        return self.also <= self.checked / 10

    def describe(self, these: int, others_did: str) -> str:
        subject = "It has" if these == 1 else "They all have"
        subject = subject if self.checked >= these else f"A sample of {self.checked:,} all have"
        rest = f"only {self.also:,}" if self.also else "none"
        verb = "do" if self.also > 1 else "does"
        which = "a sample of" if self.is_sample else "the"
        return f"{subject} {self.condition}. Of {which} {self.others:,} that {others_did}, {rest} {verb}."


class _Condition(NamedTuple):
    """All of the trials in question meet it."""

    text: str
    met_by: int  # A bit for each of the others.
    looks: int  # How many like it could be tried on its key.


def shared_trait(run: History, these: Sequence[Job], others: Sequence[Job]) -> Trait | None:
    inside, outside = (
        [flatten(chosen(run, job), run.spec.delimiter) for job in thinned(jobs)] for jobs in (these, others)
    )
    if not inside or not outside:
        return None
    keys, size = [key for key in inside[0] if all(key in it for it in inside)], len(inside)
    found = [
        condition
        for key in keys
        for condition in _conditions(key, [it[key] for it in inside], [it.get(key) for it in outside])
    ]
    if not found:
        return None
    ranked = sorted(found, key=lambda it: (it.met_by.bit_count(), it.looks))[:MAX_PAIRED]

    def is_no_luck(before: int, after: int, looks: int) -> bool:
        """Whether a condition would rarely rule out so many of the others by chance."""
        chance = math.comb(size + after, size) / math.comb(size + before, size)
        return chance * looks * len(keys) <= MAX_CHANCE

    def narrowed(first: _Condition) -> tuple[int, list[_Condition]]:
        met_by, held = first.met_by, [first]
        while met_by and len(held) < MAX_CONDITIONS:
            also, looks, place = min(
                ((met_by & it.met_by).bit_count(), it.looks, place) for place, it in enumerate(ranked)
            )
            if not is_no_luck(met_by.bit_count(), also, looks):
                break
            met_by &= ranked[place].met_by
            held.append(ranked[place])
        if rest := held[1:]:  # The first was taken on trust, and may add next to nothing.
            without, also = reduce(and_, (it.met_by for it in rest)).bit_count(), met_by.bit_count()
            if also > without / 2 and not is_no_luck(without, also, first.looks):
                return without, rest
        return met_by.bit_count(), held

    also, held = min(map(narrowed, ranked), key=lambda it: (it[0], len(it[1])))
    looks = math.prod(it.looks for it in held) * len(keys) ** (len(held) - 1)
    is_only_key = len(keys) == 1 and not also and size > 1 and len(outside) > 1
    if not (is_only_key or (is_no_luck(len(outside), also, looks) and also <= len(outside) / 4)):
        return None
    text = " and ".join(it.text for it in sorted(held, key=found.index))
    return Trait(text, also, len(outside), size, len(outside) < len(others))


def _conditions(key: Any, inside: list[Any], outside: list[Any]) -> Iterator[_Condition]:
    def condition(text: str, met: Iterator[bool], looks: int) -> _Condition:
        return _Condition(f"{key}{text}", sum(it << place for place, it in enumerate(met)), looks)

    text = repr(inside[0])
    if len(inside) > 1 and all(repr(item) == text for item in inside):
        yield condition(f"={value(inside[0])}", (repr(item) == text for item in outside), 1)
    if all(map(is_number, (*inside, *outside))):
        low, high = min(inside), max(inside)
        yield condition(f" >= {_bound(low, outside, ROUND_FLOOR)}", (it >= low for it in outside), 2)
        yield condition(f" <= {_bound(high, outside, ROUND_CEILING)}", (it <= high for it in outside), 2)
    elif 1 < len(choices := {repr(item): item for item in inside}) <= min(MAX_CHOICES, len(inside) / 2):
        looks = math.comb(len({*choices, *map(repr, outside)}), len(choices))
        either = "|".join(value(choices[it]) for it in sorted(choices))
        yield condition(f"={either}", (repr(item) in choices for item in outside), looks)


def _bound(limit: float, others: list[float], outwards: str) -> str:
    """With as few digits as leave every value on its own side, so that it can be pasted into a filter."""
    if isinstance(limit, int):
        return str(limit)
    for digits in range(4, 17):
        short = float(Context(digits, outwards).plus(Decimal(repr(limit))))
        if not any(it != limit and min(short, limit) <= it <= max(short, limit) for it in others):
            return repr(short).removesuffix(".0")
    return repr(limit)

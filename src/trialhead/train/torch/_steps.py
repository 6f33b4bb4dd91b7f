"""Deals what a sampler draws into steps, each with one batch for every rank.

A rank that took a step more than the others would wait in its all-reduce for ever.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Batch = list[Any]
Step = list[Batch]


def steps_of_rows(rows: Iterable[Any], size: int, ranks: int, drop_last: bool) -> Iterator[Step]:
    """A step holds the batch that one process would have with a batch size of `size * ranks`."""

    def deal(group: list[Any], count: int) -> list[Batch]:
        return [group[at::count] for at in range(min(count, len(group)))]

    groups = _groups(rows, size * ranks)
    steps = (deal(group, ranks) for group in groups if not drop_last or len(group) == size * ranks)
    return _with_a_full_last_step(steps, ranks, lambda few, count: deal([*itertools.chain(*few)], count))


def steps_of_batches(batches: Iterable[Batch], ranks: int) -> Iterator[Step]:
    """Batches are never mixed, since their sampler may have grouped the rows by length or class."""
    return _with_a_full_last_step(_groups(batches, ranks), ranks, _halve_the_largest)


def _groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def _with_a_full_last_step(
    steps: Iterator[Step], ranks: int, spread: Callable[[list[Batch], int], list[Batch]]
) -> Iterator[Step]:
    """A last step with too few batches borrows rows from the one before. It stays short if none can."""
    held: Step = []
    for step in steps:
        if len(step) < ranks:
            yield from _groups(spread(held + step, len(held) + ranks), ranks)
            return
        if held:
            yield held
        held = step
    if held:
        yield held


def _halve_the_largest(batches: list[Batch], count: int) -> list[Batch]:
    while len(batches) < count:
        at, largest = max(enumerate(batches), key=lambda it: (len(it[1]), it[0]))
        if len(largest) < 2:
            break
        batches[at : at + 1] = largest[: len(largest) // 2], largest[len(largest) // 2 :]
    return batches

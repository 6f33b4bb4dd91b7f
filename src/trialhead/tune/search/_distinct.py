"""Random search of a finite space, without replacement."""

from __future__ import annotations

import math
import numbers
import random
from collections.abc import Callable, Iterator
from typing import Any

from trialhead.tune.search._resolve import Draw, PendingCall, draft_of
from trialhead.tune.search._space import Branching, Choice, Container, Drawn, Node, entries, is_record
from trialhead.tune.search.sample import Function

REDRAWS = 32  # Then nearly all that is likely has been tried, and the rest is taken in a shuffled order.
_DEEPEST = 8


class DistinctDraws:
    """Draws again until a config is new, so each keeps its odds among those that remain.

    A trial's draw follows from the seed and the trials before it, so a restore finds the same again. Once all
    configs of a grid point have been tried, its draws are independent.
    """

    def __init__(self, root: Node, seed: str, plain: Callable[[int], Draw], is_shared: bool) -> None:
        """`plain` gives a trial's draw where repeats don't matter. `is_shared`: by a sample's grid points."""
        self._is_shared = is_shared
        self._root, self._plain, self._size = root, plain, _size_of(root)
        self._tried: set[int] = set()
        self._decided = 0
        self._redrawn: dict[int, Draw] = {}
        self._elsewhere: dict[int, list[Any]] = {}
        self._walked: dict[int, int] = {}  # How far the shuffled order has got, by grid point.
        rng = random.Random(f"{seed}/order")
        self._offset, self._stride = rng.randrange(self._size), 0
        while math.gcd(self._stride, self._size) != 1:
            self._stride = rng.randrange(self._size)

    def avoid(self, config: Any, before: int) -> None:
        """It ran just ahead of that trial."""
        self._elsewhere.setdefault(before, []).append(config)

    def skip_to(self, index: int) -> None:
        self._decided = max(self._decided, index)

    def draw(self, index: int) -> Draw:
        while self._decided <= index:
            for due in [it for it in self._elsewhere if it <= self._decided]:
                self._tried.update(map(self._key_of, self._elsewhere.pop(due)))
            first = self._plain(self._decided)
            if self._is_shared and first.grid_index:
                if before := self._redrawn.get(self._decided - 1):
                    self._redrawn[self._decided] = before._replace(grid_index=first.grid_index)
            elif (new := next(filter(self._takes, self._candidates(first)), first)) is not first:
                self._redrawn[self._decided] = new
            self._decided += 1
        return self._redrawn.get(index) or self._plain(index)

    def _candidates(self, first: Draw) -> Iterator[Draw]:
        yield first
        if self._walked.get(first.grid_index, 0) < self._size:
            yield from (first._replace(seed=f"{first.seed}/{again}") for again in range(REDRAWS))
        for step in range(self._walked.get(first.grid_index, 0), self._size):
            self._walked[first.grid_index] = step + 1
            yield first._replace(rank=(self._offset + step * self._stride) % self._size)

    def _takes(self, draw: Draw) -> bool:
        count = len(self._tried)
        self._tried.add(self._key_of(draft_of(self._root, draw)))
        return len(self._tried) > count

    def _key_of(self, config: Any) -> int:
        return hash(repr(_drawn_parts(self._root, config)))


def _size_of(node: Node) -> int:
    """Every config of a grid point has a rank below this. In a conditional space, some have several."""
    if isinstance(node, Container):
        return math.prod(map(_size_of, node.children.values()))
    if isinstance(node, Branching):
        return max(map(_size_of, node.branches)) * (len(node.branches) if isinstance(node, Choice) else 1)
    return node.source.size or 1 if isinstance(node, Drawn) else 1


def _drawn_parts(node: Node, value: Any) -> Any:
    """What functions compute is left out."""
    if isinstance(node, Container) and (isinstance(value, dict | list | tuple) or is_record(value)):
        given = dict(entries(value))
        return [_drawn_parts(child, given.get(name)) for name, child in node.children.items()]
    return _frozen(value, _DEEPEST) if node.varies and not isinstance(node.source, Function) else None


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes | None):
        return value
    if isinstance(value, numbers.Number):
        return (str(value),)
    if depth and (isinstance(value, dict | list | tuple) or is_record(value)):
        parts = sorted((repr(name), _frozen(item, depth - 1)) for name, item in entries(value))
        return is_record(value) and type(value), parts
    return id(value.node if isinstance(value, PendingCall) else value)

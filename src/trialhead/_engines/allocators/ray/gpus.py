"""Reserves the very GPUs that a job is using, when the group that held them has to go.

Ray can't be asked for a GPU by its id. So those that it offers are held until it offers the right one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from trialhead._engines.allocators.ray.groups import Group, Groups, pinned
from trialhead._model.resources import Slot


class _Search:
    """On one node, for one GPU at a time: two searches could each hold what the other looks for."""

    def __init__(self) -> None:
        self.wanted: list[tuple[int, Slot]] = []  # A reservation's key, and one GPU or a share of one.
        self.tries: list[Group] = []  # For the first of those. All but the last got another GPU.


class KeptGpus:
    def __init__(self, groups: Groups, is_overdue: Callable[[Group], bool]) -> None:
        self._groups, self._is_overdue = groups, is_overdue
        self._searches: dict[str, _Search] = defaultdict(_Search)
        self._kept: dict[int, list[Group]] = defaultdict(list)

    @property
    def is_searching(self) -> bool:
        """While it is, Ray may give a new group a GPU that is in use."""
        return bool(self._searches)

    def keep(self, key: int, slots: Sequence[Slot]) -> None:
        for slot in slots:
            for gpu in slot.gpu_ids:
                one = Slot(slot.node, {"GPU": min(slot.resources["GPU"], 1)}, (gpu,))
                self._searches[slot.node].wanted.append((key, one))

    def release(self, key: int) -> None:
        for search in self._searches.values():
            if search.wanted and search.wanted[0][0] == key:
                self._drop(search.tries)
            search.wanted = [each for each in search.wanted if each[0] != key]
        self._drop(self._kept.pop(key, []))

    def advance(self, present: Collection[str]) -> None:
        for node, search in list(self._searches.items()):
            if node in present and search.wanted:
                self._advance(search)
            if node not in present or not search.wanted:
                self._drop(self._searches.pop(node).tries)

    def _advance(self, search: _Search) -> None:
        if search.tries:
            (key, slot), last = search.wanted[0], search.tries[-1]
            # If none is left, another Ray job took ours in between. Then any GPU will have to do.
            is_lost = last.error is not None or self._is_overdue(last)
            if is_lost or (last.slots and last.slots[0].gpu_ids == slot.gpu_ids):
                self._kept[key].append(search.tries.pop())
                self._drop(search.tries)
                del search.wanted[0]
            elif not last.slots:
                return
        if search.wanted:
            search.tries.append(self._groups.create(pinned([search.wanted[0][1]]), ()))

    def _drop(self, groups: list[Group]) -> None:
        while groups:
            self._groups.remove(groups.pop())

"""Decides which further jobs the waiting requests call for, and how large. No clock and no I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from trialhead._core.pool import Pool
from trialhead._engines.slurm.client import NodeType
from trialhead._model.resources import Node, Request, Resources, Slot, total


class Plan(NamedTuple):
    new: list[Resources]  # The size of each job to ask for.
    needed: set[str]  # The nodes, at hand or asked for, that a waiting request counts on.
    unmet: list[Request]  # Those that must wait for a running one to end.


def shapes_of(types: Iterable[NodeType], fixed: Resources) -> list[Resources]:
    """The most that one job can have on each type of node. The commonest come first: they start soonest."""
    return [
        it.resources | fixed
        for it in sorted(types, key=lambda it: -it.count)
        if all(it.resources.get(name, 0) >= amount for name, amount in fixed.items())
    ]


def without_labels(request: Request) -> Request:
    """A node's labels are known only once it has come."""
    return replace(request, labels=())


def place(request: Request, nodes: Sequence[Node], taken: Sequence[Slot]) -> tuple[Slot, ...] | None:
    """Two of our jobs may be on one host, which a strict spread must not count twice."""
    if request.strategy == "STRICT_SPREAD":
        roomy = [it for it in nodes if Pool([it], taken).place(request.first(1))]
        nodes = list({it.host: it for it in reversed(roomy)}.values())[::-1]
    return Pool(nodes, taken).place(request)


def plan(
    wants: Iterable[Request],
    nodes: Sequence[Node],
    taken: Sequence[Slot],
    shapes: Sequence[Resources],
    fixed: Resources,
    room: int,
    to_come: Sequence[Request] = (),
) -> Plan:
    """Packs the requests in order: into `nodes`, and then into at most `room` further ones.

    Those `to_come` only make the further ones larger.
    """
    present, taken, first, unmet = list(nodes), list(taken), len(taken), []
    at_hand = {node.id for node in nodes}
    for request in map(without_labels, wants):
        for size in range(len(request.bundles), len(request.smallest().bundles) - 1, -1):
            part = request.first(size)
            if slots := place(part, present, taken):
                break
            numbers = range(len(present), len(present) + min(size, room + len(nodes) - len(present)))
            for shape in shapes if numbers else ():
                further = [Node(f"new {number}", f"new {number}", shape) for number in numbers]
                if slots := place(part, [*present, *further], taken):
                    present += [node for node in further if any(slot.node == node.id for slot in slots)]
                    break
            if slots:
                break
        if slots:
            taken += slots
        else:
            unmet.append(request)
    for request in map(without_labels, to_come):
        taken += place(request, present[len(nodes) :], [it for it in taken if it.node not in at_hand]) or ()
    sizes = (total(it.resources for it in taken if it.node == node.id) for node in present[len(nodes) :])
    new = [{name: float(math.ceil(it)) for name, it in ({"CPU": 1} | size).items()} | fixed for size in sizes]
    return Plan(new, {slot.node for slot in taken[first:]}, unmet)

"""What an autoscaler could add, and what it is doing. Pure: `internals` reads the facts from Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trialhead._model.resources import Node, Request

_PLENTY = 1e15


class NodeType(Struct, frozen=True):
    name: str
    resources: dict[str, float]
    most: int


class Activity(Struct, frozen=True):
    launching: dict[str, int] = {}  # By node type.
    failed: dict[str, str] = {}  # Why, by node type.

    def __str__(self) -> str:
        launching = ", ".join(f"{count} x {name}" for name, count in sorted(self.launching.items()))
        failed = "".join(f"; {name} failed to launch: {why}" for name, why in sorted(self.failed.items()))
        return f"the autoscaler is launching {launching or 'nothing'}{failed}"


def node_types_of(config: Mapping[str, Any]) -> tuple[NodeType, ...] | None:
    """None if some type leaves its resources to be detected, since that one might hold anything."""
    overall = config.get("max_workers", 1 << 30)
    types = tuple(
        NodeType(name, dict(kind.get("resources") or {}), min(kind.get("max_workers", overall), overall))
        for name, kind in config.get("available_node_types", {}).items()
    )
    types = tuple(kind for kind in types if kind.most > 0)
    return None if any(not kind.resources for kind in types) else types


def at_best(request: Request, nodes: Sequence[Node], types: Sequence[NodeType]) -> tuple[Request, list[Node]]:
    """The request, and the most that the cluster could offer it. Errs towards fitting, and so waiting."""
    grown = list(nodes)
    for kind in types:
        # Nodes learn their labels and these amounts only as they start.
        resources = {"CPU": _PLENTY, "memory": _PLENTY, **kind.resources}
        count = min(kind.most, len(request.bundles))
        grown += [Node(f"{kind.name}-{number}", kind.name, resources) for number in range(count)]
    return (replace(request, labels=()) if types else request), grown

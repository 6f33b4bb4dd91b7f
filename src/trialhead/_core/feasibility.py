"""Tells a request that must wait from one that can never be met, and says what is short."""

from __future__ import annotations

from collections.abc import Sequence

from trialhead._core.pool import Pool, labels_match
from trialhead._model.checks import near_match
from trialhead._model.errors import InfeasibleRequestError
from trialhead._model.resources import Node, Request, Slot, describe, total
from trialhead._model.units import format_amount


def why_infeasible(
    request: Request, nodes: Sequence[Node], setting: str, kept: Sequence[Slot] = ()
) -> InfeasibleRequestError | None:
    """`setting` is where the user asked. `kept` is held by the trial that waits for this request."""
    request = request.smallest()
    pool = Pool(nodes, kept)
    if pool.place(request):
        return None
    alone = len(nodes) == 1
    if kept and Pool(nodes).place(request):
        held, free, asked = total(slot.resources for slot in kept), pool.free(), total(request.bundles)
        name = next((name for name in asked if asked[name] > free.get(name, 0)), next(iter(held)))
        advice = (
            f"The trial holds {describe(held)} while it waits for its workers. Ask for {name} only in "
            f"{setting}, and not in tune.with_resources too."
        )
        return InfeasibleRequestError(name, asked.get(name, 0), free.get(name, 0), "what is left", advice)
    for selector in request.labels:
        if not any(labels_match(node, selector) for node in nodes):
            wanted = ", ".join(f"{key}={value}" for key, value in selector.items())
            where = "this machine" if alone else "the cluster"
            return InfeasibleRequestError(f"node with {wanted}", 1, 0, where, f"Change that in {setting}.")
    for bundle in request.bundles:
        for name, asked_amount in bundle.items():
            largest = max((node.resources.get(name, 0) for node in nodes), default=0)
            if asked_amount > largest:
                where = "this machine" if alone else "the largest node"
                advice = _advice(name, largest, nodes, setting)
                return InfeasibleRequestError(name, asked_amount, largest, where, advice)
    present = total(node.resources for node in nodes)
    for name, asked_amount in total(request.bundles).items():
        if asked_amount > present.get(name, 0):
            where = "this machine" if alone else "the whole cluster"
            advice = f"It needs {request} at once. {_advice(name, present[name], nodes, setting)}"
            return InfeasibleRequestError(name, asked_amount, present[name], where, advice)
    if request.strategy == "STRICT_SPREAD" and len(request.bundles) > len(nodes):
        advice = f'STRICT_SPREAD needs a node for each bundle. Use "SPREAD" in {setting}, or add nodes.'
        return InfeasibleRequestError("nodes", len(request.bundles), len(nodes), "the cluster", advice)
    sizes = range(len(request.bundles) - 1, 0, -1)
    fitting = next((size for size in sizes if pool.place(request.first(size))), 0)
    asked = total(request.bundles)
    shapes = "; ".join(
        sorted({describe({name: node.resources.get(name, 0) for name in asked}) for node in nodes})
    )
    advice = f"It needs {request} placed {request.strategy}, on nodes of {shapes}. Change {setting}."
    return InfeasibleRequestError("bundles", len(request.bundles), fitting, "the best placement", advice)


def _advice(name: str, present: float, nodes: Sequence[Node], setting: str) -> str:
    if present:
        return f"Ask for at most {format_amount(name, present)} in {setting}, or use a larger machine."
    known = {"CPU", "GPU", "memory", *(known for node in nodes for known in node.resources)} - {name}
    by_lower = {known_name.lower(): known_name for known_name in known}
    if close := near_match(name.lower(), by_lower, cutoff=0.7):
        return f"Did you mean {by_lower[close]!r} in {setting}?"
    if name == "GPU":
        return f"Ask for no GPU in {setting}, or check the driver and CUDA_VISIBLE_DEVICES."
    if any(node.is_remote for node in nodes):
        return f"Remove it from {setting}, or start a node that has it: `ray start --resources=...`."
    return f"Remove it from {setting}, or declare it: trialhead.init(resources={{{name!r}: 1}})."

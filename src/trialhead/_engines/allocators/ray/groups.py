"""Placement groups, made and removed on a thread, so that the loop never waits for Ray."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trialhead._engines.ray import tasks
from trialhead._engines.ray.cluster import ACCELERATOR_RESOURCE
from trialhead._model.resources import ACCELERATOR_LABEL, Node, Request, Slot, Strategy
from trialhead._os.reactor import Reactor

_NODE_LABEL = "ray.io/node-id"
_NEXT_TO_NOTHING = {"memory": 1.0}  # Ray refuses an empty bundle.


class Group:
    def __init__(self, request: Request, strategy: Strategy, since: float) -> None:
        self.strategy = strategy  # As Ray is told. It may be stricter than the request's.
        self.request, self.since = request, since  # When it was asked for, or last released.
        self.slots: tuple[Slot, ...] | None = None  # Until it is granted.
        self.error: BaseException | None = None
        self.places: tuple[Slot, ...] = ()  # Once Ray has granted it, though its GPUs may not be known yet.
        self.placed_at = since
        self.removed = False
        self.handle: Any = None
        self.occupants: list[Any] = []  # Actors, which end with the group.
        self.pending: list[Any] = []  # Ray forgets a result that no one refers to.


def pinned(slots: Sequence[Slot]) -> Request:
    return Request(tuple(s.resources for s in slots), labels=tuple({_NODE_LABEL: s.node} for s in slots))


@functools.cache
def _gpu_task() -> Any:
    return ray.remote(max_calls=0, runtime_env=tasks.PLAIN_ENVIRONMENT)(tasks.gpu_ids)


@functools.cache
def _occupant_class() -> Any:
    return ray.remote(runtime_env=tasks.PLAIN_ENVIRONMENT)(tasks.Occupant)


def _options_to_fill(slot: Slot, inside: PlacementGroupSchedulingStrategy) -> dict[str, Any]:
    rest = dict(slot.resources)
    named = {"num_cpus": rest.pop("CPU", 0), "num_gpus": rest.pop("GPU", 0), "memory": rest.pop("memory", 0)}
    return {**named, "resources": rest, "scheduling_strategy": inside}


class Groups:
    def __init__(self, reactor: Reactor, on_settled: Callable[[Group], None]) -> None:
        self._reactor, self._on_settled = reactor, on_settled
        self._thread = ThreadPoolExecutor(1, "trialhead-placement")
        self._live: set[Group] = set()

    def create(self, request: Request, nodes: Sequence[Node], strategy: Strategy | None = None) -> Group:
        group = Group(request, strategy or request.strategy, self._reactor.now())
        self._live.add(group)
        self._step(group, self._create, nodes)
        return group

    def remove(self, group: Group) -> None:
        if not group.removed:
            group.removed = True
            self._live.remove(group)
            self._thread.submit(self._remove, group)

    def close(self) -> None:
        for group in list(self._live):
            self.remove(group)
        self._thread.shutdown()

    def _step(self, group: Group, step: Callable[..., None], *arguments: Any) -> None:
        def run() -> None:
            try:
                if not group.removed:
                    step(group, *arguments)
            except Exception as error:
                self._settle(group, None, error)

        with contextlib.suppress(RuntimeError):  # The run has closed.
            self._thread.submit(run)

    def _then(self, group: Group, reference: Any, step: Callable[..., None], *arguments: Any) -> None:
        group.pending.append(reference)
        reference.future().add_done_callback(lambda done: self._step(group, step, done, *arguments))

    def _create(self, group: Group, nodes: Sequence[Node]) -> None:
        request = group.request
        bundles = [{name: amount for name, amount in each.items() if amount} for each in request.bundles]
        selectors = [dict(selector) for selector in request.labels]
        for bundle, selector in zip(bundles, selectors, strict=False):
            _ask_for_accelerator_by_resource(bundle, selector, nodes)
        group.handle = ray.util.placement_group(
            [bundle or _NEXT_TO_NOTHING for bundle in bundles],
            group.strategy,
            bundle_label_selector=selectors if any(selectors) else None,
        )
        self._then(group, group.handle.ready(), self._locate)

    def _locate(self, group: Group, ready: Future[Any]) -> None:
        ready.result()
        nodes = ray.util.placement_group_table(group.handle)["bundles_to_node_id"]
        slots = [Slot(nodes[index], bundle) for index, bundle in enumerate(group.request.bundles)]
        group.placed_at = self._reactor.now()
        group.places = tuple(slots)
        own = range(len(slots) - group.request.spare) if group.request.spare else ()
        occupied = {index for index in own if slots[index].resources}
        unknown = occupied | {i for i, slot in enumerate(slots) if slot.resources.get("GPU")}
        for index in unknown:
            options = _options_to_fill(slots[index], PlacementGroupSchedulingStrategy(group.handle, index))
            if index in occupied:
                group.occupants.append(_occupant_class().options(**options).remote())
                ids = group.occupants[-1].gpu_ids.remote()
            else:
                ids = _gpu_task().options(**options).remote()
            self._then(group, ids, self._note_gpus, index, slots, unknown)
        if not unknown:
            self._settle(group, tuple(slots))

    def _note_gpus(
        self, group: Group, ids: Future[list[str]], index: int, slots: list[Slot], unknown: set[int]
    ) -> None:
        slots[index] = Slot(slots[index].node, slots[index].resources, tuple(ids.result()))
        unknown.remove(index)
        if not unknown:
            self._settle(group, tuple(slots))

    def _settle(self, group: Group, slots: tuple[Slot, ...] | None, error: Exception | None = None) -> None:
        def on_the_loop() -> None:
            if not group.removed:
                group.slots, group.error, group.pending = slots, error, []
                self._on_settled(group)

        self._reactor.call_soon(on_the_loop)

    def _remove(self, group: Group) -> None:
        if group.handle is not None:
            ray.util.remove_placement_group(group.handle)


def _ask_for_accelerator_by_resource(
    bundle: dict[str, float], selector: dict[str, str], nodes: Sequence[Node]
) -> None:
    """An autoscaler knows a node type's accelerator as a resource, and some nodes only as a label."""
    kind = selector.get(ACCELERATOR_LABEL, "")
    resource = ACCELERATOR_RESOURCE + kind
    if kind and not kind.startswith(("!", "in(")):
        labelled = [node for node in nodes if node.labels.get(ACCELERATOR_LABEL) == kind]
        if all(resource in node.resources for node in labelled):
            del selector[ACCELERATOR_LABEL]
            bundle[resource] = 0.001

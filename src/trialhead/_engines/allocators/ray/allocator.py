"""Reservations on a cluster that others share. Ray grants them; our own books only explain the waits."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from functools import partial

import ray

from trialhead._core.admission import resource_wait
from trialhead._core.feasibility import why_infeasible
from trialhead._core.pool import Pool, split_for_lending, strictest_strategy
from trialhead._engines.allocators.ray.gpus import KeptGpus
from trialhead._engines.allocators.ray.groups import Group, Groups, pinned
from trialhead._engines.protocol import Listener
from trialhead._engines.ray import internals
from trialhead._engines.ray.autoscaler import Activity, NodeType, at_best
from trialhead._engines.ray.cluster import Census, take_census
from trialhead._engines.settings import EngineSettings
from trialhead._model.errors import PlacementTimeoutError, TrialheadError, WorkerStartError
from trialhead._model.resources import Node, Request, Resources, Slot, Wait, total
from trialhead._model.units import format_amount, format_duration
from trialhead._os.reactor import Reactor
from trialhead._worker import ray_core

CENSUS_INTERVAL_S = 1.0
CLOSE_S = 10.0
LINGER_S = 0.5  # A group that no one wants is kept this long for an equal request.
PLACING_S = 5.0  # Ray grants at once what is free, so a longer wait means that others hold it.
# For a moment Ray still counts a removed group as held, and would bend PACK or SPREAD around it.
INSIST_S = 4.0


class _Want:
    def __init__(self, request: Request, now: float) -> None:
        self.request, self.since = request, now
        self.group: Group | None = None
        self.expected: tuple[Slot, ...] = ()  # Where it would go, by our own books.
        self.most = len(request.bundles)  # An elastic request asks for less while Ray says no.
        self.insists = True  # On the strict form of its strategy, where our own books allow that.


class _Holding:
    def __init__(self, group: Group, slots: tuple[Slot, ...]) -> None:
        self.request, self.slots, self.booked = group.request, slots, slots
        self.groups = [group]
        self.lent: tuple[Slot, ...] = ()
        self.cpus: Group | None = None  # Takes back what was lent. Ray may not have granted it.
        self.reusable = True


class RayAllocator:
    is_nested = False

    def __init__(self, node_types: Sequence[NodeType] | None, settings: EngineSettings) -> None:
        """`node_types` are what an autoscaler can add: none if there is no autoscaler, None if unknown."""
        self.can_grow = node_types != ()
        self.on_draining: Callable[[str, int], None] = lambda node, deadline_ms: None
        self._node_types, self._timeout_s = node_types, settings.placement_timeout_s
        self._start_timeout_s = settings.worker_start_timeout_s
        self._wants: dict[int, _Want] = {}
        self._held: dict[int, _Holding] = {}
        self._unwanted: list[Group] = []
        self._lending = 0
        self._has_spares = False
        self._activity = Activity()
        self._free: Resources | None = None  # By Ray's books, which count other jobs too.
        self._known: dict[str, Node] = {}
        self._gone: set[str] = set()
        self._closed = threading.Event()
        self._set_nodes(take_census().nodes)

    def open(self, reactor: Reactor, listener: Listener) -> None:
        self._reactor, self._now, self._on_change = reactor, reactor.now, listener.on_change
        self._groups = Groups(reactor, self._on_settled)
        self._gpus = KeptGpus(self._groups, self._is_overdue)
        self._watcher = threading.Thread(target=self._watch, name="trialhead-cluster", daemon=True)
        self._watcher.start()
        self._tick()

    def close(self) -> None:
        self._closed.set()
        self._groups.close()
        self._watcher.join(CLOSE_S)

    def nodes(self) -> tuple[Node, ...]:
        return self._nodes

    def node(self, node_id: str) -> Node:
        return self._known[node_id]

    def remove_node(self, node_id: str) -> None:
        self._gone.add(node_id)
        self._update_nodes(self._nodes)

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        if self._node_types is not None:
            request, nodes = at_best(request, self._nodes, self._node_types)
            if error := why_infeasible(request, nodes, setting, kept):
                raise error

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        self._has_spares |= request.spare > 0
        if holding := self._held.get(key):
            if self._are_present(holding.slots):
                return holding.slots
            self.release(key)  # It has not started, and now can't.
        want = self._wants.get(key) or self._wants.setdefault(key, _Want(request, self._now()))
        if not want.expected:
            want.expected = self._pool.place(self._sized(request, want.most)) or ()
            self._pool.take(want.expected)
            if want.expected and want.group:
                want.group.since = self._now()
        self._ask(want)
        if want.group and want.group.slots:
            self._pool.give_back(want.expected)
            self._pool.take(want.group.slots)
            self._held[key] = _Holding(want.group, want.group.slots)
            del self._wants[key]
            return want.group.slots
        return self._explain(want)

    def release(self, key: int) -> None:
        if want := self._wants.pop(key, None):
            self._pool.give_back(want.expected)
            if want.group:
                self._set_aside(want.group)
        elif holding := self._held.pop(key, None):
            self._pool.give_back(holding.booked)
            self._lending -= bool(holding.lent)
            for group in holding.groups:
                (self._set_aside if holding.reusable else self._groups.remove)(group)
            if holding.cpus:
                self._groups.remove(holding.cpus)
            self._gpus.release(key)

    def lend(self, key: int) -> None:
        """Ray can't shrink a group, so groups for what is kept take its place."""
        holding = self._held[key]
        kept, lent = split_for_lending(holding.slots, holding.request.spare)
        if not lent:
            return
        self._pool.give_back(lent)
        holding.booked, holding.lent = kept, lent
        self._lending += 1
        if holding.cpus:
            self._groups.remove(holding.cpus)
            holding.cpus = None
        if holding.reusable:  # It still has its first group.
            holding.reusable = False
            self._keep_only(key, holding, kept)

    def _keep_only(self, key: int, holding: _Holding, kept: Sequence[Slot]) -> None:
        self._withdraw_demand()  # Or one of our own could take what is kept, in between.
        replaced, holding.groups = holding.groups, []
        self._gpus.keep(key, kept)
        self._gpus.advance(self._present)
        rest = [Slot(slot.node, {**slot.resources, "GPU": 0}) for slot in kept]
        if rest := [slot for slot in rest if any(slot.resources.values())]:
            holding.groups.append(self._groups.create(pinned(rest), self._nodes))
        for group in replaced:
            self._groups.remove(group)

    def reclaim(self, key: int) -> bool:
        holding = self._held[key]
        # Spare bundles come back only in our own books, since the job's tasks now run outside any group.
        own = holding.lent[: len(holding.lent) - holding.request.spare]
        # On a node that is going away there is nothing to take back.
        if cpus := [slot for slot in own if slot.node in self._present]:
            if holding.cpus is None:
                self._withdraw_demand()
                holding.cpus = self._groups.create(pinned(cpus), self._nodes)
            # Our own jobs will end, but another Ray job may never let go, so the job goes on beside it.
            is_taken = self._is_overdue(holding.cpus) and self._pool.place(pinned(cpus))
            if not (holding.cpus.slots or holding.cpus.error or is_taken):
                return False
        self._pool.take(holding.lent)
        self._lending -= bool(holding.lent)
        holding.booked, holding.lent = holding.slots, ()
        return True

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        pass

    def env_for(self, slot: Slot) -> dict[str, str]:
        """Names the group that this very slot came from, if it has bundles for the job's children."""
        for holding in self._held.values() if self._has_spares else ():
            if holding.request.spare and holding.reusable and any(slot is own for own in holding.slots):
                return {ray_core.GROUP: holding.groups[0].handle.id.hex()}
        return {}

    def _watch(self) -> None:
        """Runs on a thread, since each of these calls waits for the head."""
        while not self._closed.wait(CENSUS_INTERVAL_S):
            with contextlib.suppress(Exception):  # If the head stays away, Ray ends this process.
                activity = internals.autoscaler_activity() if self._wants and self.can_grow else None
                free = ray.available_resources() if self._wants else None
                self._reactor.call_soon(partial(self._on_census, take_census(), activity, free))

    def _on_census(self, census: Census, activity: Activity | None, free: Resources | None) -> None:
        self._update_nodes(census.nodes)
        self._free = free
        if activity and activity != self._activity:
            self._activity = activity
            self._on_change()
        for node, deadline_ms in census.draining.items():
            self.on_draining(node, deadline_ms)

    def _update_nodes(self, nodes: Sequence[Node]) -> None:
        if (present := tuple(node for node in nodes if node.id not in self._gone)) != self._nodes:
            self._set_nodes(present)
            self._on_change()

    def _set_nodes(self, nodes: tuple[Node, ...]) -> None:
        self._nodes, self._present = nodes, {node.id for node in nodes}
        self._known |= {node.id: node for node in nodes}
        self._empty = Pool(nodes)
        self._pool = Pool(nodes, (slot for holding in self._held.values() for slot in holding.booked))
        for want in self._wants.values():
            want.expected = ()

    def _tick(self) -> None:
        self._reactor.call_later(LINGER_S / 2, self._tick)
        self._gpus.advance(self._present)
        for group in [group for group in self._unwanted if self._now() - group.since > LINGER_S]:
            self._unwanted.remove(group)
            self._groups.remove(group)

    def _on_settled(self, group: Group) -> None:
        self._gpus.advance(self._present)
        self._on_change()

    def _ask(self, want: _Want) -> None:
        group = want.group
        if group and group.error and not isinstance(group.error, _RETRIED):
            raise TrialheadError(f"Ray could not reserve {want.request}: {group.error}")
        if group and not group.slots and want.request.at_least and self._is_overdue(group):
            want.most = (len(group.request.bundles) + want.request.at_least) // 2
        if group and self._has_insisted_in_vain(group):
            self._groups.remove(group)
            want.group, want.insists, group = None, False, None
        size = min(want.most, len(want.expected) or want.request.at_least or want.most)
        asked = self._sized(want.request, size, elastic=False)
        if group and (group.error or group.request != asked or not self._are_present(group.places)):
            self._groups.remove(group)
            want.group = group = None
        if group is None or group.slots is None:
            self._take_over_unwanted(want, asked)
        if self._gpus.is_searching and total(asked.bundles).get("GPU"):
            return
        if want.group is None and (want.expected or self.can_grow):
            while self._unwanted:  # They may hold what this one needs.
                self._groups.remove(self._unwanted.pop())
            # An autoscaler would launch a node for a strict request that other jobs hold up.
            insists = want.insists and not self.can_grow and len(self._nodes) > 1
            strategy = strictest_strategy(asked, want.expected) if insists else asked.strategy
            want.group = self._groups.create(asked, self._nodes, strategy)

    def _has_insisted_in_vain(self, group: Group) -> bool:
        is_stricter = group.strategy != group.request.strategy
        return is_stricter and not group.places and self._now() - group.since > INSIST_S

    def _take_over_unwanted(self, want: _Want, asked: Request) -> None:
        equal = [g for g in self._unwanted if g.request == asked and self._are_present(g.slots or ())]
        group = next((group for group in equal if group.slots), None)
        if group := group or (equal[0] if equal and want.group is None else None):
            self._unwanted.remove(group)
            if want.group:
                self._set_aside(want.group)
            want.group, group.since = group, self._now()

    def _explain(self, want: _Want) -> Wait:
        request, now = want.request.smallest(), self._now()
        if want.group and want.group.places:
            return self._explain_start(want.group)
        if want.expected and not self._is_overdue(want.group):
            return Wait("placement", f"Ray to reserve {request}")
        fits = bool(want.expected or self._empty.place(request))
        if behind_own_jobs := fits and len(self._held) > self._lending:
            want.since = now
        if self.can_grow:
            state = f"{self._why_not_granted(request)}, and " * bool(want.expected) + str(self._activity)
        elif want.expected:
            state = self._why_not_granted(request)
        elif fits:
            return resource_wait(request, self._pool)
        else:
            state = "the nodes that are left can't hold it, and no autoscaler will add one"
        if not behind_own_jobs and now - want.since > self._timeout_s:
            activity = self._activity
            failed = "; ".join(f"{name}: {why}" for name, why in activity.failed.items())
            raise PlacementTimeoutError(
                str(request), self._timeout_s, state, ", ".join(activity.launching), failed
            )
        return Wait("autoscaler" if self.can_grow else "cluster", f"{request}: {state}")

    def _explain_start(self, group: Group) -> Wait:
        """A group with GPUs or spare bundles is ready only when a process of Ray's has run in it."""
        waited = self._now() - group.placed_at
        if waited <= min(PLACING_S, self._start_timeout_s):
            return Wait("placement", f"Ray to reserve {group.request}")
        ids = {slot.node for slot in group.places}
        hosts = ", ".join(node.host for node in self._nodes if node.id in ids)
        what = f"Ray to start a process on {hosts}, and to set up its runtime_env"
        if waited <= self._start_timeout_s:
            return Wait("start", what)
        error = WorkerStartError(
            1,
            f"A worker is not ready after {format_duration(waited)}: it is waiting for {what}.\n"
            f"If it needs longer, raise worker_start_timeout_s={self._start_timeout_s:g} in trialhead.init.",
        )
        vars(error).update(
            node=hosts, phase=f"waiting for {what}", worker_start_timeout_s=self._start_timeout_s
        )
        raise error

    def _why_not_granted(self, request: Request) -> str:
        asked = total(request.bundles)
        free = asked if self._free is None else self._free
        if short := [name for name, amount in asked.items() if amount > free.get(name, 0)]:
            left = ", ".join(format_amount(name, free.get(name, 0)) for name in short)
            return f"other Ray jobs hold what it needs ({left} free)"
        return "Ray is slow to grant it, or other Ray jobs have left it in pieces on several nodes"

    def _is_overdue(self, group: Group | None) -> bool:
        return group is not None and not group.places and self._now() - group.since > PLACING_S

    def _set_aside(self, group: Group) -> None:
        group.since = self._now()
        self._unwanted.append(group)

    def _withdraw_demand(self) -> None:
        for want in self._wants.values():
            if want.group and want.group.slots is None:
                self._groups.remove(want.group)
                want.group = None
        while self._unwanted:
            self._groups.remove(self._unwanted.pop())

    def _are_present(self, slots: Sequence[Slot]) -> bool:
        return all(slot.node in self._present for slot in slots)

    @staticmethod
    def _sized(request: Request, size: int, elastic: bool = True) -> Request:
        if request.at_least is None:
            return request
        part = request.first(size)
        at_least = request.at_least if elastic else None
        return Request(part.bundles, part.strategy, at_least=at_least, labels=part.labels)


# A node was lost while its GPUs were being looked up.
_RETRIED = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.RayActorError)

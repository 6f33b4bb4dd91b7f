"""The engine for a Ray cluster."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import ray
from msgspec.structs import replace

from trialhead._engines.protocol import Exit, Listener, MemoryReading, Stream
from trialhead._engines.ray import internals
from trialhead._engines.ray.autoscaler import Activity
from trialhead._engines.ray.cluster import Census, connect, take_census
from trialhead._engines.ray.link import NodeLink
from trialhead._engines.ray.node import Remote
from trialhead._engines.ray.parcels import Parcel
from trialhead._engines.ray.reservations import LINGER_S, ClusterReservations
from trialhead._engines.settings import EngineSettings
from trialhead._model.messages import Launch
from trialhead._model.resources import Node, Request, Resources, Slot, Wait
from trialhead._os.reactor import Reactor
from trialhead._worker import ray_core
from trialhead._worker.payload import Payload

CENSUS_INTERVAL_S = 1.0
IDLE_S = 10.0  # An autoscaler can't remove a node while our relay lives there.
CLOSE_S = 10.0


class RayEngine:
    name = "ray"
    is_nested = forks_here = False

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._cluster = connect(settings)
        self.can_grow = self._cluster.can_grow
        self._nodes = take_census().nodes
        self._known = {node.id: node for node in self._nodes}
        self._gone: set[str] = set()
        self._remotes: dict[str, Remote] = {}
        self._workers: dict[int, Remote] = {}
        self._child_groups: dict[int, str] = {}  # By worker.
        self._parcels: weakref.WeakKeyDictionary[Payload, Parcel] = weakref.WeakKeyDictionary()
        self._learned: list[str] = []  # What one node's workers had to import, the others' will too.
        self._has_spares = False
        self._closed = threading.Event()

    def open(self, reactor: Reactor, listener: Listener) -> None:
        self._reactor, self._listener = reactor, listener
        self._start = self._cluster.start_for(self._settings)
        self._reservations = ClusterReservations(
            self._nodes,
            self._cluster.node_types,
            self._settings,
            reactor,
            listener.on_change,
        )
        self._watcher = threading.Thread(target=self._watch, name="trialhead-cluster", daemon=True)
        self._watcher.start()
        self._tick()

    def close(self) -> None:
        self._closed.set()
        for remote in self._remotes.values():
            remote.begin_closing()
        deadline = time.monotonic() + CLOSE_S
        for node, remote in self._remotes.items():
            if remote.finish_closing(deadline) and not self.can_grow and node not in self._cluster.idle_links:
                self._cluster.idle_links[node] = remote.link
            else:
                remote.link.close()
        self._reservations.close()
        self._parcels.clear()
        self._watcher.join(CLOSE_S)

    def nodes(self) -> tuple[Node, ...]:
        return self._nodes

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        self._reservations.check(request, setting, kept)

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        self._has_spares = self._has_spares or request.spare > 0
        return self._reservations.reserve(key, request)

    def release(self, key: int) -> None:
        self._reservations.release(key)

    def lend(self, key: int) -> None:
        self._reservations.lend(key)

    def reclaim(self, key: int) -> bool:
        return self._reservations.reclaim(key)

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        pass

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        parcel = self._parcels.get(payload)
        if parcel is None:
            parcel = self._parcels[payload] = Parcel(payload)
            weakref.finalize(payload, self._reactor.call_soon, partial(_forget, self._remotes, parcel.name))
        if self._has_spares and (group := self._reservations.group_with_spares(slot)):
            self._child_groups[worker] = group
        self._learned += preload
        remote = self._workers[worker] = self._remotes.get(slot.node) or self._open_remote(slot.node)
        remote.spawn(worker, parcel, self._learned)

    def send(self, worker: int, call_id: int, message: Any) -> None:
        if worker in self._child_groups and isinstance(message, Launch):
            message = replace(message, env={**message.env, ray_core.GROUP: self._child_groups[worker]})
        if remote := self._workers.get(worker):
            remote.send(worker, call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        if remote := self._workers.get(worker):
            remote.signal(worker, signum)

    def phase(self, worker: int) -> str:
        return self._workers[worker].phase(worker)

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        self._listener.on_message(worker, call_id, message)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._listener.on_output(worker, stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        del self._workers[worker]
        self._child_groups.pop(worker, None)
        self._listener.on_exit(worker, exit)

    def on_memory(self, reading: MemoryReading) -> None:
        self._listener.on_memory(reading)

    def on_change(self) -> None:
        self._listener.on_change()

    def _open_remote(self, node_id: str) -> Remote:
        node = self._known[node_id]
        start = self._start._replace(env={**self._start.env, "TRIALHEAD_NODE_IP": node.ip})
        link = self._cluster.idle_links.pop(node_id, None)
        if link and (link.start != start or not link.is_usable()):
            link.close()
            link = None
        remote = Remote(node, link or NodeLink(node_id, start), self._reactor, self, self._on_lost)
        remote.open(self._settings.memory, sys.argv)
        self._remotes[node_id] = remote
        return remote

    def _on_lost(self, remote: Remote, node_is_gone: bool) -> None:
        if self._remotes.get(remote.node.id) is remote:
            del self._remotes[remote.node.id]
        if node_is_gone:  # Sooner than the next census, so that the retry doesn't go there too.
            self._gone.add(remote.node.id)
            self._set_nodes(self._nodes)

    def _watch(self) -> None:
        while not self._closed.wait(CENSUS_INTERVAL_S):
            with contextlib.suppress(Exception):  # If the head stays away, Ray ends this process.
                waiting = self._reservations.is_waiting
                activity = internals.autoscaler_activity() if waiting and self.can_grow else None
                free = ray.available_resources() if waiting else None
                self._reactor.call_soon(partial(self._on_census, take_census(), activity, free))

    def _on_census(self, census: Census, activity: Activity | None, free: Resources | None) -> None:
        self._set_nodes(census.nodes)
        self._reservations.free = free
        if activity and activity != self._reservations.activity:
            self._reservations.activity = activity
            self.on_change()
        for node in census.draining.keys() & self._remotes.keys():
            self._remotes[node].on_draining(census.draining[node])
        for node, remote in list(self._remotes.items()):
            is_idle = self.can_grow and self._reactor.now() - remote.idle_since > IDLE_S
            if not remote.workers and (is_idle or node in census.draining):
                self._remotes.pop(node).link.close()

    def _set_nodes(self, nodes: Sequence[Node]) -> None:
        present = tuple(node for node in nodes if node.id not in self._gone)
        if present != self._nodes:
            self._nodes = present
            self._known |= {node.id: node for node in present}
            self._reservations.set_nodes(present)
            self.on_change()

    def _tick(self) -> None:
        self._reservations.tick()
        self._reactor.call_later(LINGER_S / 2, self._tick)


def _forget(remotes: dict[str, Remote], parcel: int) -> None:
    for remote in remotes.values():
        remote.forget(parcel)

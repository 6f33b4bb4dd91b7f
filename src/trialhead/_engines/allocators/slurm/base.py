"""What both ways of getting nodes share. A node takes work from when its link answers until it is going."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from trialhead._core.pool import Pool, split_for_lending
from trialhead._engines.allocators.exclusive import ExclusiveAllocator
from trialhead._engines.protocol import Exit, Listener
from trialhead._engines.settings import EngineSettings
from trialhead._engines.slurm import client
from trialhead._engines.slurm.job import grace_within
from trialhead._engines.slurm.reasons import WHAT_HAPPENED, EndCause
from trialhead._engines.transports.slurm.link import Link
from trialhead._engines.transports.slurm.transport import SrunTransport
from trialhead._model.resources import Node, Request, Resources, Slot, Wait
from trialhead._model.specs import Reason
from trialhead._os.reactor import Reactor

FREE_LOSSES = 3  # After so many lost nodes, it may be a trial that brings them down.


class SlurmAllocator(ExclusiveAllocator):
    def __init__(self, transport: SrunTransport, settings: EngineSettings) -> None:
        super().__init__(())
        self.on_draining: Callable[[str, int], None] = lambda node, deadline_ms: None
        self.on_news: Callable[[Reason], None] = lambda news: None
        self.still_to_come: Callable[[Request], int] = lambda request: 0
        self._transport, self._links, self._settings = transport, transport.links, settings
        self._known: dict[str, Node] = {}
        self._going: set[Link] = set()
        self._losses = 0
        self._is_open = False

    def open(self, reactor: Reactor, listener: Listener) -> None:
        self._reactor, self._on_change, self._is_open = reactor, listener.on_change, True

    def close(self) -> None:
        self._is_open = False
        self._transport.close(keep_warm=not self.can_grow)

    def node(self, node_id: str) -> Node:
        return self._known[node_id]

    def remove_node(self, node_id: str) -> None:
        """Its link has told us already."""

    def env_for(self, slot: Slot) -> Mapping[str, str]:
        return {}

    def memory_of(self, node: Node) -> int | None:
        """The most that its workers may use."""
        return min(filter(None, (self._settings.memory, int(node.resources.get("memory", 0)))), default=None)

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        if key in self._held and not {slot.node for slot in self._held[key][1]} <= self._usable():
            self.release(key)  # It has not started, and now can't.
        return super().reserve(key, request)

    def _usable(self) -> set[str]:
        return {node.id for node in self._nodes}

    def _taken(self) -> list[Slot]:
        return [
            slot
            for key, (request, slots) in self._held.items()
            for slot in (split_for_lending(slots, request.spare)[0] if key in self._lent else slots)
        ]

    def _count_anew(self) -> None:
        self._pool, self._refused = Pool(self._nodes, self._taken()), None

    def _start(self, node_id: str, options: Sequence[str], grant: Resources | None) -> Link:
        link = self._transport.start(node_id, options, grant)
        link.judge = lambda: self._hear(node_id, link)
        link.on_change = lambda: self._reactor.call_soon(link.judge)
        link.on_change()
        return link

    def _hear(self, node_id: str, link: Link) -> None:
        if not self._is_open or link.exit:
            return
        if link.hello:
            self._known[node_id] = replace(link.hello.node, id=node_id)
        if link.has_ended.is_set():
            self._going.add(link)
            self._on_ended(node_id, link)
        elif link.is_terminated and link not in self._going:
            self._drain(node_id, time.time() + grace_within(client.config().kill_wait_s))
            self._on_terminated(node_id, link)
        self._update_nodes()

    def _update_nodes(self) -> None:
        links = self._links.items()
        ready = (key for key, link in links if link.hello and link not in self._going and not link.is_closed)
        self._nodes = tuple(self._known[key] for key in ready if key in self._known)
        self._count_anew()
        self._on_change()

    def _drain(self, node_id: str, deadline: float) -> None:
        self._going.add(self._links[node_id])
        self.on_draining(node_id, int(deadline * 1000))

    def _exit_of(self, link: Link, cause: EndCause | None) -> Exit:
        """How the workers of a link that has ended went."""
        if link.hello is None:
            return Exit(None, cause="start", detail=link.last_words)
        if cause is None:
            return Exit(None, detail=link.last_words)
        detail = f"Slurm job {link.job} {WHAT_HAPPENED[cause]}."
        if cause == "node-lost":
            self._losses += 1
            return Exit(None, cause="controller" if self._losses <= FREE_LOSSES else None, detail=detail)
        return Exit(None, cause="memory" if cause == "out-of-memory" else "preemption", detail=detail)

    def _tell(self, node_id: str, cause: EndCause, message: str, **facts: float) -> None:
        job, host = self._links[node_id].job, self._known[node_id].host
        self.on_news(Reason(cause, message, {"slurm_job": job, "node": node_id, "host": host, **facts}))

    def _on_terminated(self, node_id: str, link: Link) -> None:
        raise NotImplementedError

    def _on_ended(self, node_id: str, link: Link) -> None:
        """Must set `link.exit`."""
        raise NotImplementedError

"""The engine of a run that is driven from inside a trial. The trial's own driver does the work for it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from trialhead._engines.protocol import Listener
from trialhead._model.resources import Node, Request, Slot, Wait
from trialhead._os.reactor import Reactor
from trialhead._worker import ray_core
from trialhead._worker.link import Link
from trialhead._worker.payload import Payload


class EngineCall(Struct, frozen=True):
    """From the trial to its driver: a method of `Allocator` or `Launcher`."""

    method: str
    arguments: tuple[Any, ...] = ()


class EngineNotice(Struct, frozen=True):
    """From the driver to the trial: a method of `Listener`."""

    method: str
    arguments: tuple[Any, ...] = ()


class _OuterRun:
    def __init__(self, link: Link) -> None:
        self._link = link

    def _tell(self, method: str, *arguments: Any) -> None:
        self._link.tell(EngineCall(method, arguments))

    def _call(self, method: str, *arguments: Any) -> Any:
        answer = self._link.call(EngineCall(method, arguments))
        if isinstance(answer, Exception):
            raise answer
        return answer


class NestedAllocator(_OuterRun):
    can_grow, is_nested = False, True

    def open(self, reactor: Reactor, listener: Listener) -> None:
        self._call("open")  # The trial lends its CPUs from here on.
        ray_core.leave_group()

    def close(self) -> None:
        try:
            self._call("close")  # Returns when the workers have ended, and the trial has its CPUs back.
        finally:
            self._link.restore_inbox()

    def nodes(self) -> tuple[Node, ...]:
        nodes: tuple[Node, ...] = self._call("nodes")
        return nodes

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        self._call("check", request, setting, tuple(kept))

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        answer: tuple[Slot, ...] | Wait = self._call("reserve", key, request)
        return answer

    def release(self, key: int) -> None:
        self._tell("release", key)

    def lend(self, key: int) -> None:
        self._tell("lend", key)

    def reclaim(self, key: int) -> bool:
        return bool(self._call("reclaim", key))

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        self._tell("set_blocked", tuple(slots))


class NestedLauncher(_OuterRun):
    forks_here = False

    def open(self, reactor: Reactor, listener: Listener) -> None:
        def deliver(notice: EngineNotice) -> None:
            # Whichever call is waiting on the link may be the one that reads this, so it is queued.
            reactor.call_soon(partial(getattr(listener, notice.method), *notice.arguments))

        self._sent: weakref.WeakSet[Payload] = weakref.WeakSet()
        self._reactor, self._link.on_notice = reactor, deliver
        reactor.watch(self._link.fileno(), self._link.poll)

    def close(self) -> None:
        self._reactor.unwatch(self._link.fileno())

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        if payload not in self._sent:
            self._sent.add(payload)
            self._tell("share", id(payload), payload)
        self._tell("spawn", worker, slot, id(payload), tuple(preload))

    def send(self, worker: int, call_id: int, message: Any) -> None:
        self._tell("send", worker, call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        self._tell("signal", worker, signum)

    def phase(self, worker: int) -> str:
        return str(self._call("phase", worker))

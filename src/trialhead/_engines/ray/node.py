"""One run's workers on one node, as the driver sees them."""

from __future__ import annotations

import itertools
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from msgspec.structs import replace

from trialhead._engines.protocol import Exit, Listener, MemoryReading, Stream
from trialhead._engines.ray.link import NodeLink
from trialhead._engines.ray.parcels import Parcel
from trialhead._model.messages import Preempted
from trialhead._model.resources import Node
from trialhead._os.reactor import Reactor

_runs = itertools.count()


class Remote:
    """The methods named `_on_*` are the events that a host sends."""

    def __init__(
        self,
        node: Node,
        link: NodeLink,
        reactor: Reactor,
        listener: Listener,
        on_lost: Callable[[Remote, bool], None],
    ) -> None:
        self.node, self.link = node, link
        self._reactor, self._listener, self._tell_lost = reactor, listener, on_lost
        self.workers: dict[int, str] = {}  # With the phase that each was last heard to be in.
        self.idle_since = reactor.now()
        self._parcels: set[int] = set()
        self._preloaded = 0
        self._run = next(_runs)
        self._is_open = self._flush_is_due = self._is_closing = False
        self._drain: Preempted | None = None
        link.wake = lambda: reactor.call_soon(self._receive)
        link.wake()

    def open(self, memory_limit: int | None, argv: Sequence[str]) -> None:
        self._tell("open", self._run, self.node.id, memory_limit, argv)

    def spawn(self, worker: int, parcel: Parcel, preload: Sequence[str]) -> None:
        """`preload` only ever grows."""
        if parcel.name not in self._parcels:
            self._parcels.add(parcel.name)
            parcel.send(self.link)
        self.workers[worker] = "waiting for the user's code and data to arrive"
        self._tell("spawn", worker, parcel.name, preload[self._preloaded :])
        self._preloaded = len(preload)

    def forget(self, parcel: int) -> None:
        if parcel in self._parcels:
            self._parcels.remove(parcel)
            self._tell("forget", parcel)

    def send(self, worker: int, call_id: int, message: Any) -> None:
        self._tell("send", worker, call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        self._tell("signal", worker, int(signum))
        if signum == signal.SIGKILL and not self._is_open:  # It may be long before the host can hear.
            self._reactor.call_soon(lambda: self._on_exit(worker, Exit(-signum, signalled_by_us=True)))

    def phase(self, worker: int) -> str:
        if not self.link.relay_is_up:
            return "waiting for Ray to start a process there, and to set up its runtime_env"
        if not self._is_open:
            command = self.link.start.command
            return f"running its start command, `{command}`" if command else "starting Python"
        return self.workers[worker]

    def on_draining(self, deadline_ms: int) -> None:
        if self._drain is None:
            self._drain = Preempted(deadline_ms or None)
            for worker in list(self.workers):
                self._listener.on_message(worker, 0, self._drain)

    def begin_closing(self) -> None:
        self._is_closing, self.link.wake = True, lambda: None
        self.link.tell("close")
        self.link.flush()

    def finish_closing(self, deadline: float) -> bool:
        """Whether the link is fit for another run. Waits until no worker is left."""
        while self.workers and self._is_open and time.monotonic() < deadline and not self.link.is_dead:
            if any(event[0] == "closed" for event in self.link.events(wait_s=0.1)):
                self.workers.clear()
        return not self.workers and not self.link.is_dead and self._drain is None

    def _tell(self, *command: Any) -> None:
        self.link.tell(*command)
        if not self._flush_is_due:  # All that one turn of the loop has to say goes in one call.
            self._flush_is_due = True
            self._reactor.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_is_due = False
        self.link.flush()

    def _receive(self) -> None:
        if self._is_closing:
            return
        error: Exception | None = None
        for kind, *facts in self.link.events():
            try:
                if self._is_open or kind in ("opened", "lost"):  # Anything else is an earlier run's.
                    getattr(self, f"_on_{kind}")(*facts)
            except Exception as raised:  # It ends the run, which must still hear of the other exits.
                error = error or raised
        if error:
            raise error

    def _on_opened(self, run: int) -> None:
        self._is_open = run == self._run

    def _on_phase(self, worker: int, phase: str) -> None:
        if worker in self.workers:
            self.workers[worker] = phase

    def _on_message(self, worker: int, call_id: int, message: Any) -> None:
        if worker in self.workers:
            self._listener.on_message(worker, call_id, message)

    def _on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        if worker in self.workers:
            self._listener.on_output(worker, stream, data)

    def _on_memory(self, reading: MemoryReading) -> None:
        self._listener.on_memory(reading)

    def _on_exit(self, worker: int, exit: Exit) -> None:
        if self.workers.pop(worker, None) is None:
            return
        self.idle_since = self._reactor.now()
        if exit.detail:
            exit = replace(exit, detail=f"On {self.node.host}: {exit.detail}")
        if self._drain and exit.cause is None:
            exit = replace(exit, cause="preemption")
        self._listener.on_exit(worker, exit)

    def _on_lost(self, why: str | BaseException) -> None:
        exit, node_is_gone = self._explain(why)
        self._tell_lost(self, node_is_gone)
        for worker in list(self.workers):  # One by one, so that an error over one doesn't hide the rest.
            self._reactor.call_soon(lambda worker=worker: self._on_exit(worker, exit))  # type: ignore[misc]

    def _explain(self, why: str | BaseException) -> tuple[Exit, bool]:
        if isinstance(why, str):
            if self.link.has_answered:
                return Exit(None, detail=f"The process that looks after workers, {why}"), False
            return Exit(None, cause="start", detail=f"The start command {why}"), False
        if isinstance(why, ray.exceptions.RuntimeEnvSetupError):
            return Exit(None, cause="start", detail=f"Ray could not set up the runtime_env: {why}"), False
        if isinstance(why, ray.exceptions.OutOfMemoryError):
            return Exit(None, cause="memory", detail="Ray ended its workers, since memory ran out."), False
        if self._drain or getattr(why, "preempted", False):
            return Exit(None, cause="preemption", detail="The node was drained, and has shut down."), True
        said = " ".join(line for line in str(why).splitlines()[1:] if not line.startswith("\t")) or str(why)
        if isinstance(why, ray.exceptions.ActorUnschedulableError) or "node has died" in said.lower():
            return Exit(None, detail=f"The node has died. Ray says: {said}"), True
        never_began = not self.link.relay_is_up and "node" not in said.lower()
        detail = f"Ray lost the process that we run there: {said}"
        return Exit(None, cause="start" if never_began else None, detail=detail), False

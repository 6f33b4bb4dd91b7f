"""The driver's end of one node's agent, for one run."""

from __future__ import annotations

import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from trialhead._engines.protocol import Channel, Exit, Listener, MemoryReading, Stream, Transport
from trialhead._model.messages import Preempted
from trialhead._model.resources import Node
from trialhead._os.reactor import Reactor
from trialhead._worker.frames import pack
from trialhead._worker.payload import Payload

_PIECE = 16 << 20  # So that no step on the way needs another copy of a whole payload.
_numbers = itertools.count()


class StagedPayload:
    """A payload as frames. Each node is sent them once, however many workers it starts."""

    def __init__(self, payload: Payload, transport: Transport) -> None:
        self.name = next(_numbers)
        self.frames = [transport.stage(pack(("piece", piece))) for piece in _pieces(payload)]
        self.frames.append(transport.stage(pack(("payload", self.name, payload.modules, payload.sources))))


def _pieces(payload: Payload) -> Iterator[bytes]:
    piece = bytearray()
    for whole in payload.chunks:
        chunk = memoryview(whole)
        while chunk.nbytes:
            room = _PIECE - len(piece)
            piece += chunk[:room]
            chunk = chunk[room:]
            if len(piece) == _PIECE:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece)


class AgentClient:
    """The methods named `_on_*` take the events that the agent sends."""

    def __init__(
        self,
        node: Node,
        channel: Channel,
        reactor: Reactor,
        listener: Listener,
        deliver_exit: Callable[[int, Exit], None],
        deliver_loss: Callable[[AgentClient, bool], None],
    ) -> None:
        self.node, self.channel, self._reactor = node, channel, reactor
        self._listener, self._deliver_exit, self._deliver_loss = listener, deliver_exit, deliver_loss
        self.workers: dict[int, str] = {}  # With the phase that each was last heard to be in.
        self.idle_since = reactor.now()
        self.drain: Preempted | None = None
        self._payloads: set[int] = set()
        self._preloaded = 0
        self._run = next(_numbers)
        self._unsent: list[Any] = []
        self._is_open = self._is_closing = False
        channel.wake = lambda: reactor.call_soon(self._receive)
        channel.wake()

    def open(self, argv: Sequence[str], memory_limit: int | None, spare_share: float) -> None:
        self.tell("open", self._run, self.node.id, argv, memory_limit, spare_share)

    def spawn(self, worker: int, payload: StagedPayload, preload: Sequence[str]) -> None:
        """`preload` only ever grows."""
        if payload.name not in self._payloads:
            self._payloads.add(payload.name)
            self._queue(*payload.frames)
        self.workers[worker] = "waiting for the user's code and data to arrive"
        self.tell("spawn", worker, payload.name, preload[self._preloaded :])
        self._preloaded = len(preload)

    def forget(self, payload: int) -> None:
        if payload in self._payloads:
            self._payloads.remove(payload)
            self.tell("forget", payload)

    def signal(self, worker: int, signum: int) -> None:
        self.tell("signal", worker, int(signum))
        if signum == signal.SIGKILL and not self._is_open:  # It may be long before the agent can hear.
            self._reactor.call_soon(lambda: self._on_exit(worker, Exit(-signum, signalled_by_us=True)))

    def phase(self, worker: int) -> str:
        return self.workers[worker] if self._is_open else self.channel.phase()

    def tell(self, *command: Any) -> None:
        self._queue(pack(command))

    def announce_drain(self, deadline_ms: int) -> None:
        if self.drain != Preempted(deadline_ms or None):
            self.drain = Preempted(deadline_ms or None)
            for worker in list(self.workers):
                self._listener.on_message(worker, 0, self.drain)

    def begin_closing(self) -> None:
        self._is_closing, self.channel.wake = True, lambda: None
        self.tell("close")
        self._flush()

    def finish_closing(self, deadline: float) -> bool:
        """Waits until no worker is left. Returns whether the channel is fit for another run."""
        while self.workers and self._is_open and time.monotonic() < deadline:
            if (events := self.channel.read(wait_s=0.1)) is None:
                return False
            if ("closed",) in events:
                self.workers.clear()
        return not self.workers and self.drain is None

    def _queue(self, *frames: Any) -> None:
        if not self._unsent:  # All that one turn of the loop has to say goes in one write.
            self._reactor.call_soon(self._flush)
        self._unsent += frames

    def _flush(self) -> None:
        frames, self._unsent = self._unsent, []
        self.channel.write(frames)

    def _receive(self) -> None:
        if self._is_closing:
            return
        if (events := self.channel.read()) is None:
            self._end_all_workers()
            return
        error: Exception | None = None
        for kind, *facts in events:
            try:
                if self._is_open or kind == "opened":  # Anything else is an earlier run's.
                    getattr(self, f"_on_{kind}")(*facts)
            except Exception as raised:  # It ends the run, which must still hear of the other exits.
                error = error or raised
        if error:
            raise error

    def _end_all_workers(self) -> None:
        exit, node_is_gone = self.channel.why_lost(self.drain is not None)
        self._deliver_loss(self, node_is_gone)
        for worker in self.workers:  # One by one, so that an error over one doesn't hide the rest.
            self._reactor.call_soon(partial(self._on_exit, worker, exit))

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
        if self.drain and exit.cause is None:
            exit = replace(exit, cause="preemption")
        self._deliver_exit(worker, exit)

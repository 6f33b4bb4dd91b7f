"""Numbers the engine's workers and reservations, and hands what it hears to each worker's owner."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, Protocol

from trialhead._engines.protocol import Engine, Exit, MemoryReading, Stream
from trialhead._model.resources import Slot
from trialhead._worker.payload import Payload


class Owner(Protocol):
    @property
    def job_id(self) -> str | None:
        """The job whose memory this worker counts towards."""

    def on_message(self, worker: int, call_id: int, message: Any) -> None: ...

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None: ...

    def on_exit(self, worker: int, exit: Exit) -> None: ...


class Workers:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.owners: dict[int, Owner] = {}
        self.memory_listener: Callable[[MemoryReading], None] = lambda reading: None
        self.change_listener: Callable[[], None] = lambda: None
        self._numbers = itertools.count(1)
        self._learned: list[str] = []

    def new_key(self) -> int:
        return next(self._numbers)

    def spawn(self, owner: Owner, slot: Slot, payload: Payload) -> int:
        worker = next(self._numbers)
        self.owners[worker] = owner
        learned, self._learned = self._learned, []
        self.engine.spawn(worker, slot, payload, learned)
        return worker

    def learn(self, modules: tuple[str, ...]) -> None:
        """A worker had to import these. They are preloaded only if another is wanted."""
        self._learned += modules

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        self.owners[worker].on_message(worker, call_id, message)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self.owners[worker].on_output(worker, stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        self.owners.pop(worker).on_exit(worker, exit)

    def on_memory(self, reading: MemoryReading) -> None:
        self.memory_listener(reading)

    def on_change(self) -> None:
        self.change_listener()

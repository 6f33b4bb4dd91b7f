"""What the runtime asks of an engine, and what it hears back. All calls are made on the loop's thread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from trialhead._model.resources import Node, ProcessMemory, Request, Slot, Wait

if TYPE_CHECKING:
    from trialhead._os.reactor import Reactor
    from trialhead._worker.payload import Payload

Stream = Literal["stdout", "stderr"]


class Exit(Struct, frozen=True):
    code: int | None  # Negative for a signal; None if the process was lost with its node or template.
    signalled_by_us: bool = False  # It was still alive when our signal was sent.
    cause: Literal["memory", "preemption", "start"] | None = None  # Where the engine knows better.
    detail: str = ""


class MemoryReading(Struct, frozen=True):
    node: str
    limit: int  # What all the workers there may use together.
    workers: dict[int, tuple[ProcessMemory, ...]]  # Each one's process tree.


class Listener(Protocol):
    def on_message(self, worker: int, call_id: int, message: Any) -> None: ...

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None: ...

    def on_exit(self, worker: int, exit: Exit) -> None:
        """The last that is heard of a worker. Its descendants are gone too."""

    def on_memory(self, reading: MemoryReading) -> None: ...

    def on_change(self) -> None:
        """The nodes have changed, or `reserve` or `reclaim` may now give another answer."""


class Engine(Protocol):
    """Serves one run. The runtime chooses the numbers that name reservations and workers."""

    name: str  # For people to read. Code asks for the capabilities below.
    can_grow: bool  # An autoscaler may add nodes for requests that wait.
    is_nested: bool  # Its slots come from an outer run, whose other jobs compete for them.
    forks_here: bool  # Each worker costs this process a few open files.

    def open(self, reactor: Reactor, listener: Listener) -> None: ...

    def close(self) -> None:
        """Leaves no worker and no reservation behind."""

    def nodes(self) -> tuple[Node, ...]: ...

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        """Raises `InfeasibleRequestError` if the request could never be met beside `kept`."""

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        """Never blocks. After a `Wait` the runtime asks again under the same key, or releases it.

        A wait of kind "placement" means that the request is expected to be granted shortly.
        """

    def release(self, key: int) -> None: ...

    def lend(self, key: int) -> None:
        """Frees a reservation's CPUs and spare bundles until `reclaim`."""

    def reclaim(self, key: int) -> bool: ...

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        """Says that the ranks in these slots wait for another job of this run, and so will free nothing."""

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        """Starts `worker.main.serve` in a fresh process. Messages may be sent to it at once."""

    def send(self, worker: int, call_id: int, message: Any) -> None: ...

    def signal(self, worker: int, signum: int) -> None: ...

    def phase(self, worker: int) -> str:
        """What a worker that isn't ready yet is waiting for, as a phrase such as "importing torch"."""

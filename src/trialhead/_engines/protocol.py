"""The parts of an engine, and what the driver hears from them. All calls are made on the loop's thread."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from trialhead._model.resources import Node, ProcessMemory, Request, Slot, Wait
from trialhead._model.specs import Reason

if TYPE_CHECKING:
    from trialhead._os.gpus import Gpu
    from trialhead._os.reactor import Reactor
    from trialhead._worker.payload import Payload

Stream = Literal["stdout", "stderr"]
UNSEEN_PID = 0  # Stands for all of a GPU's processes that its node can't see, as in a container.


class Exit(Struct, frozen=True):
    code: int | None  # Negative for a signal; None if the process was lost with its node or template.
    signalled_by_us: bool = False  # It was still alive when our signal was sent.
    cause: Literal["memory", "preemption", "start", "controller"] | None = (
        None  # Where the engine knows better.
    )
    detail: str = ""


class MemoryReading(Struct, frozen=True):
    node: str
    limit: int  # What all the workers there may use together.
    workers: dict[int, tuple[ProcessMemory, ...]]  # Each one's process tree.
    gpus: tuple[Gpu, ...] = ()  # Only when they have been read anew.


class Listener(Protocol):
    def on_message(self, worker: int, call_id: int, message: Any) -> None: ...

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None: ...

    def on_exit(self, worker: int, exit: Exit) -> None:
        """The last that is heard of a worker. Its descendants are gone too."""

    def on_memory(self, reading: MemoryReading) -> None: ...

    def on_change(self) -> None:
        """The nodes have changed, or `reserve` or `reclaim` may now give another answer."""


class Allocator(Protocol):
    """Decides which slots a run's requests get. The caller chooses the key that names each reservation."""

    can_grow: bool  # An autoscaler may add nodes for requests that wait.
    is_nested: bool  # The slots come from an outer run, whose other jobs compete for them.

    def open(self, reactor: Reactor, listener: Listener) -> None: ...

    def close(self) -> None:
        """Leaves no reservation behind."""

    def nodes(self) -> tuple[Node, ...]:
        """Those that take new work. May be called before `open`."""

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        """Raises `InfeasibleRequestError` if the request could never be met beside `kept`."""

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        """Never blocks. After a `Wait` the caller asks again under the same key, or releases it.

        A wait of kind "placement" means that the request is expected to be granted shortly.
        """

    def release(self, key: int) -> None: ...

    def lend(self, key: int) -> None:
        """Frees a reservation's CPUs and spare bundles until `reclaim`."""

    def reclaim(self, key: int) -> bool:
        """Takes back what was lent. False if it is not free yet."""

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        """Says that the ranks in these slots wait for another job of this run, and so will free nothing."""


class Launcher(Protocol):
    """Starts, signals and watches a run's workers. The caller chooses the number that names each."""

    forks_here: bool  # Each worker costs this process a few open files.

    def open(self, reactor: Reactor, listener: Listener) -> None: ...

    def close(self) -> None:
        """Leaves no worker behind."""

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        """Starts `_worker.main.serve` in a fresh process. Messages may be sent to it at once."""

    def send(self, worker: int, call_id: int, message: Any) -> None: ...

    def signal(self, worker: int, signum: int) -> None: ...

    def phase(self, worker: int) -> str:
        """What a worker that isn't ready yet is waiting for, as a phrase such as "importing torch"."""


class Sharing(Protocol):
    """What an allocator whose machine other runs use too needs from the driver, and can tell it."""

    def introduce(self, name: str) -> None:
        """Gives the name by which the others' users will know this run."""

    def may_keep(self, key: int, unused_s: float) -> bool:
        """Whether a reservation whose job has ended may stay for the next, or is now another run's due."""

    def set_parked(self, keys: Collection[int]) -> None:
        """Says that the jobs in these reservations can't go on until a further one is granted."""

    def parked_to_give_up(self) -> Collection[int]:
        """Reservations of which one must end, because another run and this one wait for each other."""

    def set_memory_used(self, size: int) -> None: ...

    def others_memory(self) -> dict[str, int]:
        """What each other run's jobs use now, by a phrase that names it. It is slow."""

    def expect_memory(self, key: int, size: int, room: int) -> None:
        """Has the reservation wait until `size` fits beside the other runs, which with it have `room`."""


class Ending(Struct, frozen=True):
    """The batch job that the driver is in is about to end."""

    reason: Reason
    grace_s: float  # For what runs to store a checkpoint.


class EarlierRun(Struct, frozen=True):
    parent: str  # Its storage_path.
    name: str
    run_id: str
    is_finished: bool = False


class BatchJob(Protocol):
    """The job that the driver itself is in. It has a time limit, and may be started again."""

    is_interactive: bool  # The process is a person's session, and must outlive the run.
    warnings: list[str]

    def open(self, reactor: Reactor) -> None: ...

    def close(self) -> None:
        """Requeues the job if `conclude` said so, and then waits to be ended."""

    def outlook(self) -> tuple[str, bool]:
        """What will happen at its time limit, and whether all is well with that."""

    def earlier_run(self, identity: object, given: object) -> EarlierRun | None:
        """The run that a call with an equal `identity` began, when the job last started.

        `given` tells such calls apart. The seeds in it are set back to those that the run began with.
        """

    def begin(self, run: EarlierRun, on_ending: Callable[[Ending], None]) -> None: ...

    def explain_signal(self) -> Ending | None:
        """Whether the signal that has just come is the batch system's. It may take a few seconds."""

    def conclude(self, is_finished: bool, progressed: bool, is_ending: bool) -> Reason | None:
        """Decides on a requeue, and says so. The kind is why the job ends, or "not-requeued"."""


class NodeNews(Protocol):
    """An allocator that can say why a node goes, and may size its nodes for jobs that are yet to be made."""

    on_news: Callable[[Reason], None]
    still_to_come: Callable[[Request], int]  # How many more like this one could run beside it.


class Engine:
    """An allocator and a launcher, for one run. Its calls and capabilities are their own."""

    def __init__(
        self,
        name: str,
        allocator: Allocator,
        launcher: Launcher,
        sharing: Sharing | None = None,
        job: BatchJob | None = None,
        news: NodeNews | None = None,
        status_command: str = "ray status",
    ) -> None:
        self.job, self.news = job, news
        self.status_command = status_command  # What shows people the state of its cluster.
        self.name = name  # For people to read. Code asks for a capability.
        self.allocator, self.launcher, self.sharing = allocator, launcher, sharing
        self.can_grow, self.is_nested = allocator.can_grow, allocator.is_nested
        self.nodes, self.check, self.set_blocked = allocator.nodes, allocator.check, allocator.set_blocked
        self.reserve, self.release = allocator.reserve, allocator.release
        self.lend, self.reclaim = allocator.lend, allocator.reclaim
        self.forks_here, self.phase = launcher.forks_here, launcher.phase
        self.spawn, self.send, self.signal = launcher.spawn, launcher.send, launcher.signal

    def open(self, reactor: Reactor, listener: Listener) -> None:
        if self.job:
            self.job.open(reactor)
        self.allocator.open(reactor, listener)
        self.launcher.open(reactor, listener)

    def close(self) -> None:
        """Workers end first, so that no slot is given up while it is in use."""
        try:
            self.launcher.close()
        finally:
            self.allocator.close()
            if self.job:
                self.job.close()


class ClusterNodes(Protocol):
    """What the agent launcher needs from a cluster's allocator."""

    can_grow: bool
    on_draining: Callable[[str, int], None]  # Takes a node's id, and when it goes: ms since 1970, or 0.

    def node(self, node_id: str) -> Node:
        """Any node that a slot has named, even one that has since gone."""

    def remove_node(self, node_id: str) -> None:
        """The launcher has seen this node die, so nothing more may be placed there."""

    def env_for(self, slot: Slot) -> Mapping[str, str]:
        """Variables for the job that runs in this slot."""


class Channel(Protocol):
    """Carries frames (`_worker.frames`) to and from one node's agent, in order."""

    wake: Callable[[], None]  # Called from any thread when there is something to `read`.

    def write(self, frames: Sequence[Any]) -> None:
        """Never blocks. Each frame is bytes, or came from `Transport.stage`."""

    def read(self, wait_s: float = 0.0) -> list[Any] | None:
        """The values that have arrived, or None when the agent is lost."""

    def why_lost(self, is_draining: bool) -> tuple[Exit, bool]:
        """How the agent's workers ended, and whether the node itself is gone."""

    def phase(self) -> str:
        """What an agent that has not answered yet is waiting for."""

    def close(self) -> None:
        """The agent then ends every worker, and itself."""


class Transport(Protocol):
    def connect(self, node: Node, arguments: Sequence[str]) -> Channel:
        """Never blocks. Where no agent runs yet, runs Python there with these arguments, on the channel."""

    def keep(self, node: Node, channel: Channel) -> None:
        """Takes back a channel whose agent is idle. A later run's `connect` may return it."""

    def stage(self, frame: bytes) -> Any:
        """Prepares a frame that may be large, and that many nodes will be sent."""

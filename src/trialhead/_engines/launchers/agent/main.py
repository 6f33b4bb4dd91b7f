"""The agent: a process on a node that runs the fork launcher for a driver elsewhere.

Frames are `(method, *arguments)`. Those that it reads name a method of `Agent`, or `send` or `signal` of its
launcher. Those that it writes name an `_on_*` method of `client.AgentClient`.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from trialhead._engines.launchers.fork.launcher import ForkLauncher
from trialhead._engines.launchers.fork.template import Recipe
from trialhead._engines.protocol import Exit, MemoryReading, Stream
from trialhead._model.resources import Slot
from trialhead._model.version import VERSION
from trialhead._os.reactor import Reactor
from trialhead._switching import AS_RAY_VARIABLE, SHIM_FOLDER
from trialhead._worker import frozen
from trialhead._worker.frames import Unpacker, pack
from trialhead._worker.payload import Payload

_PHASE_INTERVAL_S = 0.5
_STEADY_MEMORY_INTERVAL_S = 2.0


def versions() -> str:
    """What must be equal on the driver and a node, since they exchange pickles and bytecode."""
    return f"trialhead {VERSION} on Python {sys.version_info.major}.{sys.version_info.minor}"


def start_arguments() -> list[str]:
    """For the Python that is to become an agent of this driver."""
    return ["-c", f"from {__name__} import main; main()", versions()]


def check_versions(wanted: str) -> None:
    if wanted != versions():
        sys.exit(f"The driver has {wanted}, and this node has {versions()}. Install the same on both.")


class Connection(Protocol):
    """A socket, or what stands in for one."""

    def fileno(self) -> int: ...

    def recv(self, size: int, /) -> bytes:
        """Raises `BlockingIOError` if what came was not for the agent."""

    def sendall(self, data: bytes, /) -> None: ...


class Agent:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._reactor = connection, Reactor()
        self._unpacker = Unpacker()
        self._unsent: list[bytes] = []
        self._launcher: ForkLauncher | None = None
        self._pieces: list[bytes] = []
        self._payloads: dict[int, Payload] = {}
        self._phases: dict[int, str] = {}  # Of the workers that have said nothing yet.
        self._memory_told: tuple[float, dict[int, int]] = (0.0, {})  # When, and each worker's size.
        self._connected = True

    def serve(self) -> None:
        self._reactor.watch(self._connection.fileno(), self._read_commands)
        self._tell_phases()
        try:
            while self._connected:
                self._reactor.run_once()
                if self._unsent:
                    self._connection.sendall(b"".join(self._unsent))
                    self._unsent.clear()
        except ConnectionError:
            pass
        finally:
            self.close()

    def open(self, run: int, node: str, argv: Sequence[str], memory_limit: int | None, spare: float) -> None:
        launcher = ForkLauncher(node, Recipe.of_this_process({})._replace(argv=argv), memory_limit, spare)
        launcher.open(self._reactor, self)
        self._launcher, self._slot = launcher, Slot(node, {})
        self._tell("opened", run)

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        self._launcher, self._payloads, self._phases = None, {}, {}
        self._tell("closed")

    def piece(self, data: bytes) -> None:
        self._pieces.append(data)

    def payload(self, name: int, modules: Sequence[str], sources: bytes) -> None:
        self._payloads[name], self._pieces = Payload(self._pieces, modules, sources), []

    def forget(self, name: int) -> None:
        self._payloads.pop(name, None)

    def spawn(self, worker: int, name: int, preload: Sequence[str]) -> None:
        assert self._launcher
        self._phases[worker] = ""
        self._launcher.spawn(worker, self._slot, self._payloads[name], preload)
        self._payloads[name].chunks = ()  # They are now in the file that workers map.

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        self._phases.pop(worker, None)
        self._tell("message", worker, call_id, message)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._tell("output", worker, stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        self._phases.pop(worker, None)
        self._tell("exit", worker, exit)

    def on_memory(self, reading: MemoryReading) -> None:
        """Only news is sent, or a large cluster's readings would keep its driver busy."""
        sizes = {worker: sum(process.size for process in tree) for worker, tree in reading.workers.items()}
        told_at, told = self._memory_told
        if (
            reading.gpus
            or sum(sizes.values()) > reading.limit
            or self._reactor.now() - told_at > _STEADY_MEMORY_INTERVAL_S
            or any(abs(size - told.get(worker, 0)) > size * 0.05 for worker, size in sizes.items())
        ):
            self._memory_told = self._reactor.now(), sizes
            self._tell("memory", reading)

    def on_change(self) -> None:
        """The fork launcher never calls this."""

    def _tell_phases(self) -> None:
        self._reactor.call_later(_PHASE_INTERVAL_S, self._tell_phases)
        for worker, told in self._phases.items():
            if self._launcher and (phase := self._launcher.phase(worker)) != told:
                self._phases[worker] = phase
                self._tell("phase", worker, phase)

    def _read_commands(self) -> None:
        try:
            data = self._connection.recv(1 << 20)
        except BlockingIOError:
            return
        self._connected = bool(data)
        for method, *arguments in self._unpacker.feed(data):
            getattr(self._launcher if method in ("send", "signal") else self, method)(*arguments)

    def _tell(self, *event: Any) -> None:
        self._unsent.append(pack(event))


def main() -> None:
    check_versions(sys.argv[1])
    if AS_RAY_VARIABLE in os.environ:  # As `trialhead run` does, but with this node's copy of the stand-in.
        sys.path.insert(0, SHIM_FOLDER)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (SHIM_FOLDER, os.environ.get("PYTHONPATH"))))
    copied = os.environ.get(frozen.SHIPPED_VARIABLE, "")
    os.environ[frozen.SHIPPED_VARIABLE] = os.getcwd() + os.pathsep + copied  # The agent starts in the copy.
    # When a node is told to shut down, its workers' last checkpoints still pass through here.
    signal.signal(signal.SIGTERM, lambda *_: None)
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    Agent(connection).serve()

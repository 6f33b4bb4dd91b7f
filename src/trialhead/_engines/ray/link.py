"""The driver's end of one node's relay. Nothing blocks: Ray's threads fill a queue that the loop empties."""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trialhead._engines.ray import host, relay
from trialhead._worker.frames import Unpacker, pack

ray.cloudpickle.register_pickle_by_value(relay)

# Undoes the job's start command, which Ray would retry in silence if it were wrong.
# It also undoes the Python of a `pip`, `uv` or `conda` environment.
PLAIN_ENVIRONMENT = {"py_executable": ""}


class Start(NamedTuple):
    """How a node's host process is started. When any of it changes, the process is replaced."""

    command: str  # For a shell; empty for the Python that Ray runs on that node.
    env: dict[str, str]
    path: tuple[str, ...]  # Importable where they exist; relative ones are inside the working_dir.
    cwd: str


@functools.cache
def _relay_class() -> Any:
    return ray.remote(num_cpus=0, max_concurrency=8, max_task_retries=-1)(relay.Relay)


class NodeLink:
    """Outlives a run, so that the next one finds the node's template warm."""

    def __init__(self, node: str, start: Start) -> None:
        self.start = start
        self.wake: Callable[[], None] = lambda: None
        self.relay_is_up = self.has_answered = self.is_dead = False
        self._unpacker = Unpacker()
        self._unsent: list[bytes] = []
        self._received: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._writes, self._reads = itertools.count(), itertools.count()
        self._writing: Any = None
        self._actor = (
            _relay_class()
            .options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
                runtime_env=PLAIN_ENVIRONMENT if start.command else None,
            )
            .remote(*start, [host.versions()])
        )
        self._read()

    def tell(self, *command: Any) -> None:
        self._unsent.append(pack(command))

    def tell_stored(self, frame: Any) -> None:
        """Sends a frame that is in Ray's object store, so that nodes can fetch it from each other."""
        self.flush()
        self._writing = self._actor.write.remote(next(self._writes), frame)

    def flush(self) -> None:
        if self._unsent:
            data, self._unsent = b"".join(self._unsent), []
            self._writing = self._actor.write.remote(next(self._writes), data)

    def events(self, wait_s: float = 0.0) -> Iterator[tuple[Any, ...]]:
        """What has arrived. The last is `("lost", why)`, with the host's last words or Ray's error."""
        try:
            answer = self._received.get(wait_s > 0, wait_s or None)
        except queue.Empty:
            return
        outcome = answer.exception() or answer.result()
        if not isinstance(outcome, bytes):
            self.close()
            yield ("lost", outcome)
            return
        self._read()
        self.relay_is_up, self.has_answered = True, self.has_answered or bool(outcome)
        yield from self._unpacker.feed(outcome)

    def is_usable(self) -> bool:
        """Between runs: drops what the last one left unread, and so finds whether the host has died."""
        while not self._received.empty():
            list(self.events())
        return not self.is_dead

    def close(self) -> None:
        """The host sees its socket close, and ends every worker."""
        self.is_dead, self.wake = True, lambda: None
        with contextlib.suppress(ray.exceptions.RayError, ValueError):  # Ray may be gone before us.
            if ray.is_initialized():
                for call in (self._reading, self._writing):  # Or Ray would print that it retries them.
                    if call is not None:
                        ray.cancel(call)
                ray.kill(self._actor)

    def _read(self) -> None:
        self._reading = self._actor.read.remote(next(self._reads))
        self._reading.future().add_done_callback(self._on_answer)

    def _on_answer(self, answer: Future[Any]) -> None:
        self._received.put(answer)
        self.wake()

"""Before a cluster's nodes get jobs, each shows that it can start a worker and use the run's storage."""

from __future__ import annotations

import pickle
import signal
from collections.abc import Sequence
from typing import Any

from trialhead._core.attempt import deadlines
from trialhead._core.pool import Pool
from trialhead._driver.run import Run
from trialhead._engines.protocol import Exit, Stream
from trialhead._model import layout
from trialhead._model import messages as m
from trialhead._model.errors import NodeStorageError, StorageNotSharedError, WorkerStartError
from trialhead._model.resources import LOCAL_NODE, Node, Request, Slot
from trialhead._model.units import format_duration
from trialhead._storage import StorageError
from trialhead._worker import payload

BYSTANDER_S = 15.0  # A job waits only so long for the checks of nodes that it doesn't run on.
START_TRIES = 3


def _can_use_storage(link: object, pickled: bytes) -> bool:
    storage = pickle.loads(pickled)
    if not storage.exists(layout.MARKER):
        return False
    storage.probe()
    return True


class NodeChecks:
    def __init__(self, run: Run, start_timeout_s: float) -> None:
        self._run, self._workers, self._engine = run, run.workers, run.workers.engine
        self._start_timeout_s, self._now = start_timeout_s, run.reactor.now
        self._payload: payload.Payload | None = None
        self._passed = {LOCAL_NODE}  # The driver has checked its own machine.
        self._running: dict[int, tuple[Node, float]] = {}  # By worker, with the time that it began.
        self._tries: dict[str, int] = {}
        self._output: dict[int, bytes] = {}
        self._surveyed: list[Request] = []
        self._said_slow: set[int] = set()

    def begin(self, request: Request) -> None:
        """Checks every node that the request could be given. A nested run checks only those that it gets."""
        if self._engine.is_nested or request in self._surveyed:
            return
        self._surveyed = [request, *self._surveyed[:15]]
        labels: Sequence[dict[str, str]] = request.labels or [{}] * len(request.bundles)
        parts = {repr(part): part for part in zip(request.bundles, labels, strict=True)}.values()
        for node in self._engine.nodes():
            if any(Pool([node]).place(Request((bundle,), labels=(wanted,))) for bundle, wanted in parts):
                self._check(node)

    def passed(self, slots: Sequence[Slot]) -> bool:
        unchecked = {slot.node for slot in slots} - self._passed
        for node in self._engine.nodes() if unchecked else ():
            if node.id in unchecked:
                self._check(node)
        for worker, (node, began) in self._running.items():
            if node.id in unchecked:
                self._watch_start(worker, node, self._now() - began)
        if unchecked or self._run.state.live:
            return not unchecked
        return all(self._now() - began > BYSTANDER_S for _, began in self._running.values())

    def withdraw(self) -> None:
        while self._running:
            self._engine.signal(self._running.popitem()[0], signal.SIGKILL)

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        if not isinstance(message, m.FunctionDone) or worker not in self._running:
            return
        node, _ = self._running.pop(worker)
        uri = self._run.storage.uri
        if isinstance(error := message.error, StorageError):
            raise NodeStorageError(node.host, error.kind, str(error))
        if error:
            raise NodeStorageError(node.host, "other", f"Could not open {uri}: {error}.")
        if not message.value:
            raise StorageNotSharedError(uri, node.host)
        self._passed.add(node.id)
        self._run.wake()

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._output[worker] = (self._output.get(worker, b"") + data)[-2000:]

    def on_exit(self, worker: int, exit: Exit) -> None:
        output = self._output.pop(worker, b"").decode(errors="replace")
        if worker not in self._running:
            return
        node, _ = self._running.pop(worker)
        self._run.wake()
        if exit.cause == "start" or self._tries[node.id] >= START_TRIES:
            detail = exit.detail or f"On {node.host}: it ended with status {exit.code}.\n{output}".rstrip()
            self._fail(node, detail)

    def _check(self, node: Node) -> None:
        if node.id in self._passed or any(node.id == other.id for other, _ in self._running.values()):
            return
        self._payload = self._payload or payload.dump(_can_use_storage)
        self._tries[node.id] = self._tries.get(node.id, 0) + 1
        worker = self._workers.spawn(self, Slot(node.id, {}), self._payload)
        self._running[worker] = (node, self._now())
        self._engine.send(worker, 0, m.RunFunction(pickle.dumps(self._run.storage)))

    def _watch_start(self, worker: int, node: Node, waited: float) -> None:
        timed_out = waited > self._start_timeout_s
        if not timed_out and (waited < deadlines.SLOW_START_S or worker in self._said_slow):
            return
        phase = self._engine.phase(worker).replace("loading the user's code and data", "checking the storage")
        text = f"A worker on {node.host} is not ready after {format_duration(waited)}: it is {phase}."
        limit = f"worker_start_timeout_s={self._start_timeout_s:g}"
        if timed_out:
            detail = f"{text}\nIf it needs longer, raise {limit} in trialhead.init."
            self._fail(node, detail, phase=phase, worker_start_timeout_s=self._start_timeout_s)
        self._said_slow.add(worker)
        message = f"{text} Waiting up to {limit}."
        self._run.note("warning", "worker-start-slow", message, phase=phase, node=node.host, s=waited)

    def _fail(self, node: Node, detail: str, **facts: Any) -> None:
        error = WorkerStartError(1, detail)
        vars(error).update(node=node.host, **facts)
        raise error

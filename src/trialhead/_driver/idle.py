"""Workers that have finished a job and keep their seat for the next, under `reuse_actors`."""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

from trialhead._driver.gang import Gang, Seat
from trialhead._driver.services import Services
from trialhead._engines.protocol import Exit, Stream
from trialhead._model.resources import Request


class IdleWorkers:
    job_id = None

    def __init__(self, services: Services) -> None:
        self._services, self._engine = services, services.workers.engine
        self._gangs: dict[int, Gang] = {}  # The last gang of each.
        self._dismissed: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._gangs)

    def add(self, worker: int, gang: Gang) -> None:
        self._gangs[worker] = gang
        self._services.workers.owners[worker] = self

    def find(self, request: Request) -> Seat | None:
        for worker, gang in self._gangs.items():
            same = request.bundles == tuple(slot.resources for slot in gang.seat.slots)
            if same and worker not in self._dismissed:
                return Seat(gang.seat.key, gang.seat.slots, worker)
        return None

    def take(self, worker: int) -> None:
        del self._gangs[worker]

    def dismiss_all(self) -> None:
        for worker in self._gangs.keys() - self._dismissed:
            self._dismissed.add(worker)
            self._engine.send(worker, 0, None)
            kill = partial(self._engine.signal, worker, signal.SIGKILL)
            self._services.run.reactor.call_later(self._gangs[worker].plan.exit_grace_s, kill)

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        """A thread that its last trial left behind has nothing to add to that trial."""

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._services.console.output(self._gangs[worker].job, 0, stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        self._dismissed.discard(worker)
        self._engine.release(self._gangs.pop(worker).seat.key)
        self._services.run.wake()

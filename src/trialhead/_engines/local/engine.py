"""The engine for one machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trialhead._engines.allocators.exclusive import ExclusiveAllocator
from trialhead._engines.local.machine import describe_machine
from trialhead._engines.local.processes import Processes
from trialhead._engines.local.template import recipe_for
from trialhead._engines.protocol import Listener
from trialhead._engines.settings import EngineSettings
from trialhead._model.resources import Slot
from trialhead._os.reactor import Reactor
from trialhead._worker.payload import Payload


class LocalEngine(ExclusiveAllocator):
    name = "local"
    can_grow, is_nested, forks_here = False, False, True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__([describe_machine(settings)])
        self._settings = settings

    def open(self, reactor: Reactor, listener: Listener) -> None:
        recipe = recipe_for(self._settings)
        self._processes = Processes(self.nodes()[0].id, recipe, self._settings.memory, reactor, listener)

    def close(self) -> None:
        self._processes.close()

    def spawn(self, worker: int, slot: Slot, payload: Payload, preload: Sequence[str] = ()) -> None:
        self._processes.spawn(worker, payload, preload)

    def send(self, worker: int, call_id: int, message: Any) -> None:
        self._processes.send(worker, call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        self._processes.signal(worker, signum)

    def phase(self, worker: int) -> str:
        return self._processes.phase(worker)

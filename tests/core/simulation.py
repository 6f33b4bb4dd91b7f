"""An engine with no processes. It delivers workers' messages in a seeded order, and can kill the driver."""

import math
import os
import signal
from collections import deque
from pathlib import Path

from trialhead._engines.allocators.exclusive import ExclusiveAllocator
from trialhead._engines.protocol import Exit, MemoryReading
from trialhead._model import messages as m
from trialhead._model.resources import Node, ProcessMemory, total
from trialhead._model.specs import Failure, StoredFile

NODES = (
    Node("a", "a", {"CPU": 3.0, "GPU": 2.0, "memory": 1e9}),
    Node("b", "b", {"CPU": 2.0, "memory": 1e9}),
)
STEPS = 5


class Killed(BaseException):
    """Stands for `kill -9` of the driver."""


class World:
    """What outlives a driver: the dice, and what the workers were promised."""

    def __init__(self, rng, folder):
        self.rng, self.folder = rng, Path(folder)
        self.faults = rng.choice([0, 0.02, 0.1])
        self.diverges = rng.choice([0, 0, 0.3])  # How often a score is not finite.
        self.acknowledged = set()  # (job, iteration) of every report that returned.
        self.saved = {}  # By job: the iteration of the last checkpoint whose report returned.
        self.checkpoints = set()

    def score(self):
        if self.rng.random() < self.diverges:
            return self.rng.choice([math.nan, math.inf, -math.inf])
        return round(self.rng.random(), 1)  # So that some tie.


class SimulatedEngine(ExclusiveAllocator):
    name, can_grow, is_nested, forks_here = "local", False, False, True

    def __init__(self, world):
        super().__init__(NODES)
        self._world, self._rng = world, world.rng
        self._slots, self._scripts, self._inboxes = {}, {}, {}
        self._runnable = set()

    def open(self, reactor, listener):
        self._reactor, self._listener = reactor, listener

    def close(self):
        pass

    def spawn(self, worker, slot, payload, preload=()):
        self._slots[worker], self._inboxes[worker] = slot, deque()
        self._scripts[worker] = self._script(worker)
        for node in NODES:
            here = [slot for slot in self._slots.values() if slot.node == node.id]
            assert all(
                used <= node.resources[name] for name, used in total(s.resources for s in here).items()
            )
            for gpu in "01":
                assert sum(min(1, slot.resources["GPU"]) for slot in here if gpu in slot.gpu_ids) <= 1

    def send(self, worker, call_id, message):
        if worker in self._scripts:
            self._inboxes[worker].append(message)
            self._wake(worker)

    def signal(self, worker, signum):
        if worker in self._scripts and signum != signal.SIGURG:
            self._scripts[worker] = iter([Exit(-signum, signalled_by_us=True)])
            self._wake(worker)

    def _wake(self, worker):
        self._runnable.add(worker)
        self._reactor.call_soon(self._step)

    def _step(self):
        if not self._runnable:
            return
        worker = self._rng.choice(sorted(self._runnable))
        self._runnable.remove(worker)
        if self._rng.random() < self._world.faults / 4:
            sizes = {w: (ProcessMemory(w, "python", self._rng.randrange(10**9)),) for w in self._scripts}
            self._listener.on_memory(MemoryReading("a", 10**9, sizes))
        action = Exit(1) if self._rng.random() < self._world.faults / 2 else next(self._scripts[worker])
        if isinstance(action, Exit):
            del self._scripts[worker], self._slots[worker]
            self._runnable.discard(worker)
            self._listener.on_exit(worker, action)
        elif action is not None:
            self._wake(worker)
            self._listener.on_message(worker, 1, action)

    def _receive(self, worker):
        while not self._inboxes[worker]:
            yield None
        return self._inboxes[worker].popleft()

    def _script(self, worker):
        while launch := (yield from self._receive(worker)):
            if isinstance(launch, m.RunFunction):  # A node's check of the storage.
                yield m.FunctionDone(True)
                break
            yield m.Ready(worker, "host", "ip")
            failure = yield from self._attempt(worker, launch)
            yield m.Finished(failure)
            if failure or not launch.reusable:
                break
        yield Exit(0)

    def _attempt(self, worker, launch):
        world, rank, job = self._world, launch.ranks.world_rank, launch.job
        if launch.resume.path:
            files = os.listdir(world.folder / launch.resume.path)
            assert len(files) == launch.ranks.world_size, "It was given a checkpoint that isn't whole."
        if launch.resume.path is None or launch.resume.path.startswith(launch.folder):
            assert launch.resume.iteration >= world.saved.get(job, 0), "A saved step is to run again."
        else:
            world.saved.pop(job, None)  # A clone takes its donor's count.
        for step in range(launch.resume.iteration + 1, STEPS + 1):
            if self._rng.random() < world.faults:
                return Failure("worker", "ValueError: unlucky", rank, error_types=("builtins:ValueError",))
            yield m.Arrive({"score": world.score()}, 0.01, m.Offer() if step != 3 else None)
            answer = yield from self._receive(worker)
            if isinstance(answer, m.Upload):
                (world.folder / answer.path).mkdir(parents=True, exist_ok=True)
                (world.folder / answer.path / str(rank)).write_bytes(b"x")
                yield m.Stored(answer.ticket, (StoredFile(str(rank), 1),))
                answer = yield from self._receive(worker)
            if answer.checkpoint:
                world.saved[job] = step
                world.checkpoints.add(answer.checkpoint)
            if answer.go_on or answer.checkpoint:
                world.acknowledged.add((job, step))
            if not answer.go_on:
                break
        return None

"""A world for the real driver with no processes, clock or disk. Dice order all that happens."""

import heapq
import io
import itertools
import math
import signal
from collections import deque

from msgspec.structs import replace

from trialhead._driver.run import Environment
from trialhead._engines.allocators.exclusive import ExclusiveAllocator
from trialhead._engines.protocol import Engine, Exit, MemoryReading
from trialhead._journal import JournalWriter
from trialhead._model import events as ev
from trialhead._model import messages as m
from trialhead._model.inspection import Frame, Inspect, Inspectable, Stack, Vitals
from trialhead._model.resources import Node, ProcessMemory, total
from trialhead._model.specs import Failure, StoredFile
from trialhead._storage import Digest, Entry, Storage, join

NODES = (
    Node("a", "a", {"CPU": 3.0, "GPU": 2.0, "memory": 1e9}),
    Node("b", "b", {"CPU": 2.0, "memory": 1e9}),
)
STEPS = 5
HANG_S = 20_000
HANG_TIMEOUT_S = 4


class Killed(BaseException):
    """Stands for `kill -9` of the driver."""


class Simulation:
    """What outlives a driver: the dice, the time, the storage, and what the workers were promised."""

    def __init__(self, rng, storage):
        self.rng, self.storage, self.time = rng, storage, 0.0
        self.faults = rng.choice([0, 0.02, 0.1])
        self.diverges = rng.choice([0, 0, 0.3])  # How often a score is not finite.
        self.acknowledged = set()  # (job, iteration) of every report that returned.
        self.saved = {}  # By job: the iteration of the last checkpoint whose report returned.
        self.checkpoints = set()
        self.stuck = set()  # The ranks that hang in the latest attempt at training.
        self.promises = Promises(self)
        self.run = self.launcher = None  # The latest driver's.

    def environment(self, lifetime):
        """For a driver that is killed after so many events."""
        self.launcher = Launcher(self)
        return Environment(
            engine=lambda: Engine("simulated", ExclusiveAllocator(NODES), self.launcher),
            reactor=lambda: Reactor(self),
            clock=lambda: 1.8e9 + self.time,
            journal=lambda storage: Journal(storage, self, lifetime),
            background=lambda reactor, name: Background(reactor, self.rng),
            exporter=lambda run, *_: setattr(self, "run", run) or NoFiles(),
        )

    def score(self):
        if self.rng.random() < self.diverges:
            return self.rng.choice([math.nan, math.inf, -math.inf])
        return round(self.rng.random(), 1)  # So that some tie.


class Promises:
    """The invariants. It follows the stored events by itself, so it shares no mistake with the fold."""

    def __init__(self, simulation):
        self._simulation, self._spec = simulation, None
        self._live, self._ended, self._reported, self._capped = {}, set(), set(), set()
        self._begun, self._last_score, self._scored = {}, {}, {}

    def on_stored(self, event):
        match event:
            case ev.DriverStarted():
                self._spec = event.spec
            case ev.Steered(action="set") if limit := event.values.get("max_concurrent_trials"):
                self._spec = replace(self._spec, max_concurrent=limit)
            case ev.AttemptStarted():
                assert event.job not in self._ended, "A finished job ran again."
                assert event.job not in self._live, "A job runs twice."
                self._live[event.job] = event.slots
                self._simulation.stuck.clear()
                assert len(self._live) <= (self._spec.max_concurrent or math.inf)
                check_no_slot_is_held_twice([slot for slots in self._live.values() for slot in slots])
            case ev.AttemptEnded():
                del self._live[event.job]
                if hang := event.failure and event.failure.facts.get("hang"):
                    assert self._simulation.stuck, "A gang that was only slow was killed."
                    assert set(hang["ranks"]) == self._simulation.stuck, "The wrong rank is named."
            case ev.JobEnded():
                self._ended.add(event.job)
            case ev.JobReopened():
                self._ended.discard(event.job)
            case ev.Reported():
                self._reported.add((event.job, event.iteration))
                self._last_score[event.job] = event.metrics["score"]
            case ev.CheckpointBegun():
                self._begun[event.checkpoint] = event
            case ev.CheckpointCommitted():
                begun = self._begun[event.checkpoint]
                if math.isfinite(score := self._last_score[begun.job]):
                    self._scored.setdefault(begun.job, []).append((score, begun.path))
            case ev.CheckpointDeleting() if event.reason.kind == "keep_best_trials":
                self._capped.add(self._begun[event.checkpoint].job)
            case ev.CheckpointDeleting() if event.reason.kind == "max_total_bytes":
                self._capped |= {self._begun[event.checkpoint].job} & self._ended - {"train"}

    def check(self):
        simulation = self._simulation
        check_no_slot_is_held_twice(simulation.launcher.slots.values())
        assert simulation.acknowledged <= self._reported, "A report that returned is not stored."
        if self._spec and self._spec.objective:
            for job in self._scored.keys() - self._capped:
                assert self._has_best_of(self._scored[job]), "A trial's best checkpoint is gone."
            kept, everyone = self._spec.retention, list(itertools.chain(*self._scored.values()))
            if everyone and (kept.score or not kept.keep_best_trials):
                assert self._has_best_of(everyone), "The run's best checkpoint is gone."

    def _has_best_of(self, scored):
        best = {"min": min, "max": max}[self._spec.objective.mode](score for score, _ in scored)
        return any(self._simulation.storage.is_file(f"{path}/0") for score, path in scored if score == best)


def check_no_slot_is_held_twice(slots):
    for node in NODES:
        here = [slot for slot in slots if slot.node == node.id]
        for name, used in total(slot.resources for slot in here).items():
            assert used <= node.resources[name] + 1e-9, f"Node {node.id} has given out {used} {name}."
        for gpu in "01":
            assert sum(min(1, slot.resources["GPU"]) for slot in here if gpu in slot.gpu_ids) <= 1


class Reactor:
    """Runs one thing at a time, and checks the promises after each. When nothing is due, time jumps."""

    def __init__(self, simulation):
        self._simulation, self._due, self._order = simulation, [], itertools.count()

    def now(self):
        return self._simulation.time

    def call_later(self, seconds, callback):
        heapq.heappush(self._due, (self.now() + seconds, next(self._order), callback))

    def call_soon(self, callback):
        self.call_later(0.001, callback)

    def run_once(self):
        if self._simulation.storage.local_root and self._simulation.rng.random() < 0.2:
            self._simulation.run.page_out()  # As a long run does now and then.
        self._simulation.promises.check()
        while True:  # A real turn may hear several workers before it flushes.
            self._simulation.time, _, callback = heapq.heappop(self._due)
            assert self.now() < HANG_S, "The run hangs."
            callback()
            self._simulation.promises.check()
            if self._due[0][0] > self.now() or self._simulation.rng.random() < 0.7:
                return

    def close(self):
        pass


class Background:
    """Works in order, and at any pace."""

    def __init__(self, reactor, rng):
        self._reactor, self._rng, self._free_at, self.outstanding = reactor, rng, 0.0, 0

    def submit(self, work, then=None):
        def finish(value):
            self.outstanding -= 1
            if then:
                then(value)

        def begin():
            value = work()
            self._reactor.call_soon(lambda: finish(value))

        self.outstanding += 1
        self._free_at = max(self._free_at, self._reactor.now()) + self._rng.choice([0.0001, 0.0001, 0.02])
        self._reactor.call_later(self._free_at - self._reactor.now(), begin)

    def close(self):
        pass


class Journal(JournalWriter):
    """Stores at each flush, as on a disk. Once its lifetime is over, what was not flushed is lost."""

    def __init__(self, storage, simulation, lifetime):
        super().__init__(storage)
        self._promises, self._lifetime = simulation.promises, lifetime
        self._unflushed, self._left = [], math.inf

    def append(self, event):
        self._left -= 1
        self._die_if_due()
        self._unflushed.append(event)
        if isinstance(event, ev.DriverStarted):
            self._left = self._lifetime
            self.flush()
        elif self._left == 0 and self._lifetime % 2:
            self.flush()  # Half of the kills cut between a fact and the decision that follows it.

    def flush(self):
        self._die_if_due()
        events, self._unflushed = self._unflushed, []
        for event in events:
            super().append(event)
            self._promises.on_stored(event)
        if events:
            super().sync()

    sync = flush

    def when_durable(self, callback):
        self.flush()
        callback()

    def _die_if_due(self):
        if self._left < 0:
            raise Killed


class NoFiles:
    def __getattr__(self, name):
        return lambda *arguments: None


class MemoryStorage(Storage):
    filesystem = None

    def __init__(self):
        self._files = {}  # Shared with its children.
        self._move_to("")

    def _move_to(self, path):
        self.path, self.uri = path, f"memory://{path}"

    def open(self, path):
        if not self.is_file(path):
            raise FileNotFoundError(path)
        return io.BytesIO(self._files[join(self.path, path)])

    def create(self, path, data):
        if self.is_file(path):
            raise FileExistsError(path)
        self.write(path, data)

    def put(self, source, path):
        digest = Digest()
        self._files[join(self.path, path)] = digest.add(source().read())
        return digest

    def is_file(self, path):
        return join(self.path, path) in self._files

    def exists(self, path):
        return self.is_file(path) or any(self.list(path))

    def list(self, prefix=""):
        folder = join(self.path, prefix) + "/"
        inside = ((name, data) for name, data in self._files.copy().items() if name.startswith(folder))
        return (Entry(join(prefix, name.removeprefix(folder)), len(data), 0.0) for name, data in inside)

    def folders(self, prefix=""):
        below = (entry.path.removeprefix(join(prefix)).lstrip("/") for entry in self.list(prefix))
        return sorted({path.partition("/")[0] for path in below if "/" in path})

    def remove(self, paths):
        for path in paths:
            self._files.pop(join(self.path, path), None)

    def probe(self):
        return []


class Launcher:
    """Its workers are generators that follow a script, fail now and then, and are heard in any order."""

    forks_here = False

    def __init__(self, simulation):
        self._simulation, self._rng = simulation, simulation.rng
        self.slots, self._scripts, self._inboxes = {}, {}, {}
        self._runnable, self._busy = set(), set()

    def open(self, reactor, listener):
        self._reactor, self._listener = reactor, listener

    def close(self):
        pass

    def phase(self, worker):
        raise AssertionError("Simulated workers start at once.")

    def spawn(self, worker, slot, payload, preload=()):
        self.slots[worker], self._inboxes[worker] = slot, deque()
        self._scripts[worker] = self._script(worker)
        check_no_slot_is_held_twice(self.slots.values())

    def send(self, worker, call_id, message):
        if isinstance(message, Inspect):
            self._reactor.call_later(self._rng.choice([0.001, 0.3]), lambda: self._inspect(worker, message))
        elif worker in self._scripts:
            self._inboxes[worker].append(message)
            self._wake(worker)

    def _inspect(self, worker, request):
        """Now and then a rank holds the GIL."""
        now = self._reactor.now()
        if worker in self._scripts and not request.force:
            self._listener.on_message(worker, 0, Vitals(now, cpu_s=now * (worker in self._busy)))
        if worker in self._scripts and (request.force or self._rng.random() < 0.8):
            self._listener.on_message(worker, 0, Stack((Frame("loop.py", 1, "loop"),)))

    def _compute(self, worker, seconds):
        self._busy.add(worker)
        until = self._reactor.now() + seconds
        self._reactor.call_later(seconds, lambda: worker in self._scripts and self._wake(worker))
        while self._reactor.now() < until:
            yield None
        self._busy.discard(worker)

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
        if self._rng.random() < self._simulation.faults / 4:
            sizes = {w: (ProcessMemory(w, "python", self._rng.randrange(10**9)),) for w in self._scripts}
            self._listener.on_memory(MemoryReading("a", 10**9, sizes))
        action = Exit(1) if self._rng.random() < self._simulation.faults / 2 else next(self._scripts[worker])
        if isinstance(action, Exit):
            del self._scripts[worker], self.slots[worker]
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
            if launch.job == "train":
                yield Inspectable(1, 1, 1)
            yield m.Ready(worker, "host", "ip")
            failure = yield from self._attempt(worker, launch)
            yield m.Finished(failure)
            if failure or not launch.reusable:
                break
        yield Exit(0)

    def _attempt(self, worker, launch):
        simulation, rank, job = self._simulation, launch.ranks.world_rank, launch.job
        if launch.resume.path:
            files = list(simulation.storage.list(launch.resume.path))
            assert len(files) == launch.ranks.world_size, "It was given a checkpoint that isn't whole."
        if launch.resume.path is None or launch.resume.path.startswith(launch.folder):
            assert launch.resume.iteration >= simulation.saved.get(job, 0), "A saved step is to run again."
        else:
            simulation.saved.pop(job, None)  # A clone takes its donor's count.
        for step in range(launch.resume.iteration + 1, STEPS + 1):
            if self._rng.random() < simulation.faults:
                return Failure("worker", "ValueError: unlucky", rank, error_types=("builtins:ValueError",))
            if job == "train" and self._rng.random() < 0.03:
                yield from self._compute(worker, 2 * HANG_TIMEOUT_S)
            if job == "train" and self._rng.random() < simulation.faults / 2:
                simulation.stuck.add(rank)
                yield from itertools.repeat(None)
            yield m.Arrive(
                {"score": simulation.score(), "cost": self._rng.randrange(4)},
                0.01,
                m.Offer() if step != 3 else None,
            )
            answer = yield from self._receive(worker)
            if isinstance(answer, m.Upload):
                simulation.storage.write(f"{answer.path}/{rank}", b"x")
                yield m.Stored(answer.ticket, (StoredFile(str(rank), 1),))
                answer = yield from self._receive(worker)
            if answer.checkpoint:
                simulation.saved[job] = step
                simulation.checkpoints.add(answer.checkpoint)
            if answer.go_on or answer.checkpoint:
                simulation.acknowledged.add((job, step))
            if not answer.go_on:
                break
        return None

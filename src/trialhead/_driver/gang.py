"""One attempt of one job: its workers from launch to exit. A Tune trial is a gang of one."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from trialhead._core.state import Job
from trialhead._driver.barrier import Arrival, Barrier
from trialhead._driver.deaths import describe_death
from trialhead._driver.policy import Plan
from trialhead._driver.reports import Reports, refusal_of
from trialhead._driver.watchdog import Watchdog
from trialhead._engines.nested import EngineCall
from trialhead._engines.protocol import Exit, Stream
from trialhead._model import events as ev
from trialhead._model import messages as m
from trialhead._model.resources import Slot
from trialhead._model.specs import Failure, Reason
from trialhead._model.values import Values
from trialhead._worker import sigterm

if TYPE_CHECKING:
    from trialhead._driver.services import Services

STOP_GRACE_S = 3.0
_KEPT_OUTPUT = 2000


class Seat(Struct, frozen=True):
    """A granted reservation, and the idle worker that comes with it when workers are reused."""

    key: int
    slots: tuple[Slot, ...]
    idle_worker: int | None = None


class Gang:
    def __init__(self, services: Services, job: Job, plan: Plan, seat: Seat, on_end: Callable[[Gang], None]):
        self._services, self._run, self._engine = services, services.run, services.workers.engine
        self.job, self.plan, self.seat, self._on_end = job, plan, seat, on_end
        self.job_id: str | None = job.id
        self.slots = seat.slots[: len(seat.slots) - job.request.spare]
        self.barrier = Barrier(plan.reporters or len(self.slots))
        self._everyone = self.barrier if self.barrier.size == len(self.slots) else Barrier(len(self.slots))
        self.reports = Reports(self._run, services.ledger, job, plan, self.reply)
        self.watchdog = Watchdog(self, services)
        self.reports.on_told_to_end = partial(self.watchdog.kill_after, plan.exit_grace_s)
        self.workers: list[int] = []  # By rank.
        self.finished: set[int] = set()  # The ranks whose function returned.
        self.failures: list[Failure] = []
        self.requeue_reason: Reason | None = None
        self.returned: Values | None = None
        self.peak_memory = 0
        self.passed_memory_request = False
        self.stopped = False  # By a signal from us, so nothing that it says from now on is a failure.
        self.reusable_worker: int | None = None
        self._alive: dict[int, int] = {}  # Ranks by worker.
        self._accounted_for: set[int] = set()
        self._last_output: dict[int, bytes] = {}

    def start(self) -> None:
        workers = self._services.workers
        launches = self._services.launches.for_ranks(self.job, self.plan, self.slots)
        for rank, (slot, launch) in enumerate(zip(self.slots, launches, strict=True)):
            worker = self.seat.idle_worker or workers.spawn(self, slot, self.plan.payload)
            workers.owners[worker] = self
            self._alive[worker] = rank
            self.workers.append(worker)
            self._engine.send(worker, 0, launch)

    @property
    def ran_to_its_end(self) -> bool:
        return len(self.finished) == len(self.slots) and not self.reports.told_to_end

    def reply(self, rank: int, call_id: int, answer: object) -> None:
        if self.workers[rank] in self._alive:
            self._engine.send(self.workers[rank], call_id, answer)

    def stop(self, requeue_reason: Reason | None = None) -> None:
        """Ends it without blame. A trial gets a moment to unwind; ranks in a collective could not."""
        self.requeue_reason = self.requeue_reason or requeue_reason
        if self.stopped or self.failures:
            return
        self.stopped = True
        if self.plan.gang or not self.job.attempts[-1].workers:
            self.kill()
        else:
            if not self.finished and not self.reports.told_to_end:
                self.signal(sigterm.UNWIND)
                self.signal(signal.SIGTERM)
            self.watchdog.kill_after(STOP_GRACE_S)

    def fail(self, failure: Failure) -> None:
        """Ends it at once, for a reason of ours."""
        if not self.stopped and not self.failures:
            self.failures.append(failure)
            self.stopped = True
        self.kill()

    def kill(self) -> None:
        self.signal(signal.SIGKILL)

    def signal(self, signum: int, ranks: Sequence[int] | None = None) -> None:
        for worker, rank in self._alive.items():
            if ranks is None or rank in ranks:
                self._engine.signal(worker, signum)

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        rank = self._alive[worker]
        match message:
            case m.Arrive() | m.Collective():
                self._on_arrival(Arrival(rank, call_id, message, self._run.reactor.now()))
            case m.Claim() | m.Stored() | m.Abandon():
                self.reports.on_stored(rank, call_id, message)
            case m.Ready(pid, host, ip):
                self._services.launches.nodes_that_see_storage.add(self.slots[rank].node)
                self._run.record(ev.WorkerReady(time.time(), self.job.id, rank, pid, host, ip))
                self.watchdog.on_ready()
            case m.Finished():
                self._on_finished(worker, rank, message)
            case m.Ask(m.PreemptionQuery()):
                self.reply(rank, call_id, self.watchdog.preemption_seen_by(rank))
            case m.Ask(question):
                self._services.policy.answer(self.job, question, partial(self.reply, rank, call_id))
            case EngineCall():
                self._services.nesting.serve(self, worker, call_id, message)
            case m.Linked(uri):
                self._run.record(ev.RunLinked(time.time(), self.job.id, uri))
            case m.Note(severity, reason):
                if reason.kind == "storage-retry":  # Each one counts.
                    self._run.record(ev.Noted(time.time(), severity, reason, self.job.id))
                else:
                    self._run.note(severity, reason.kind, reason.message, self.job.id, **reason.facts)
            case m.Prompt():
                line = self._services.console.converse(self.job, message)
                if call_id:
                    self.reply(rank, call_id, line)
            case m.Preempted(deadline_ms, by_sigterm) if not self.stopped:
                self.watchdog.on_preemption_notice(rank, deadline_ms, by_sigterm)
            case m.SavedElsewhere():
                self.watchdog.saved_elsewhere = True
            case m.Redo(reports):
                self.reports.on_redo(reports)
            case m.Stack(text):
                self.watchdog.on_stack(rank, text)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        rank = self._alive[worker]
        if stream == "stderr":
            self._last_output[rank] = (self._last_output.get(rank, b"") + data)[-_KEPT_OUTPUT:]
        self._services.console.output(self.job, rank, stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        rank = self._alive.pop(worker)
        if rank not in self._accounted_for and not exit.signalled_by_us and not self.stopped:
            who = f"Rank {rank}" if self.plan.gang else "The trial's process"
            output = self._last_output.get(rank, b"").decode(errors="replace")
            failure = describe_death(exit, who, rank, rank in self.job.attempts[-1].workers, output)
            if failure.cause == "memory":
                failure = self._services.memory.killed_by_kernel(self, rank)
            self._on_failure(failure)
        self._services.nesting.on_worker_gone(worker)
        self.end_if_done()

    def end_if_done(self) -> None:
        if not self._alive and not self._services.nesting.holds_anything_of(self):
            self._on_end(self)

    def _on_arrival(self, arrival: Arrival) -> None:
        if self.failures or (self.stopped and self.plan.gang):
            return
        everyone = isinstance(arrival.message, m.Collective) and arrival.message.everyone
        arrivals = (self._everyone if everyone else self.barrier).arrive(arrival)
        if arrivals is None:
            self._check_barrier()
        elif isinstance(first := arrivals[0].message, m.Collective):
            sent = [each.message.data for each in arrivals if isinstance(each.message, m.Collective)]
            for each in arrivals:
                self.reply(each.rank, each.call_id, sent if first.gather else first.data)
        else:
            self.reports.on_arrived(arrivals)

    def _check_barrier(self) -> None:
        if mismatch := self.barrier.mismatch():
            self.fail(mismatch)

    def _on_finished(self, worker: int, rank: int, message: m.Finished) -> None:
        self._accounted_for.add(rank)
        if self.stopped:
            return
        for digest, pickled in (message.pickles or {}).items():
            self._run.objects.add_pickle(digest, pickled)
        if failure := message.failure or (message.returned and refusal_of(message.returned)):
            self._on_failure(failure)
            return
        self._services.workers.learn(message.imported)
        self.returned = message.returned or self.returned
        self.finished.add(rank)
        if rank < self.barrier.size:
            self.barrier.ended.add(rank)
        self._check_barrier()
        if self.plan.reusable and not self._services.nesting.holds_anything_of(self):
            self.reusable_worker = worker
            del self._alive[worker]
            self._on_end(self)
        elif len(self.finished) == len(self.slots):
            self.watchdog.kill_after(self.plan.exit_grace_s)

    def _on_failure(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.signal(
            signal.SIGKILL, [rank for rank in self._alive.values() if rank not in self._accounted_for]
        )
        self.watchdog.kill_after(STOP_GRACE_S if self.plan.gang else self.plan.exit_grace_s)

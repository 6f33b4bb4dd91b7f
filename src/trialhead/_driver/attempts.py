"""Starts the attempts that may start, and settles each one that ends."""

from __future__ import annotations

import os
import re
import time
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trialhead._core import retries
from trialhead._core.admission import concurrency_wait
from trialhead._core.pool import in_rank_order
from trialhead._core.state import Job
from trialhead._driver.barrier import name_ranks
from trialhead._driver.gang import Gang, Seat
from trialhead._driver.idle import IdleWorkers
from trialhead._driver.interrupts import Interrupts
from trialhead._driver.services import Services
from trialhead._model import events as ev
from trialhead._model.errors import WorkerStartError
from trialhead._model.resources import Request, Wait
from trialhead._model.specs import Failure, Reason
from trialhead._os import open_files
from trialhead._os.variables import check_variables
from trialhead._storage import Storage, StorageError
from trialhead._storage.errors import kind_of_os_error

if TYPE_CHECKING:
    from trialhead._driver.node_checks import NodeChecks

MAX_OVERTAKING = 64  # Smaller jobs may pass one that doesn't fit, but not for ever.
MAX_DEMAND = 16  # An autoscaler is shown so many of the waiting jobs.
SIGNAL_LAG_S = 2.0  # Whoever signals every process may come to the driver last.
_BREAKDOWNS = ("full", "denied", "unavailable", "credentials", "bucket")


class Attempts:
    def __init__(self, services: Services, interrupts: Interrupts) -> None:
        self._interrupts = interrupts
        self._services, self._run, self._state = services, services.run, services.run.state
        self._engine = services.workers.engine
        self._asked: dict[str, tuple[int, Request]] = {}  # Reservations of jobs that have not started.
        self._held_up: Job | None = None
        self._overtaken = 0
        self.idle = IdleWorkers(services)
        self._checks: NodeChecks | None = None
        if any(node.is_remote for node in self._engine.nodes()):
            from trialhead._driver import node_checks

            timeout_s = services.settings.worker_start_timeout_s
            self._checks = node_checks.NodeChecks(self._run, services.workers, timeout_s)

    def admit(self) -> None:
        refused: list[Request] = []
        placing: set[str] = set()
        considered: set[str] = set()
        first_wait: tuple[Job, Wait] | None = None
        for job in self._services.policy.candidates():
            if job.live is not None or job.request in refused or retries.pause_left(job, time.time()):
                continue
            wait = concurrency_wait(self._state, len(placing)) or self._services.nesting.wait()
            if wait := wait or self._services.memory.wait_for(job) or self._wait_for_files(job):
                first_wait = first_wait or (job, wait)
                break
            seat = self._idle_seat(job) or self._reserve(job)
            considered.add(job.id)
            if isinstance(seat, Seat):
                if self._checks and (wait := self._services.memory.wait_on(job, seat.slots)):
                    placing.add(job.id)
                    first_wait = first_wait or (job, wait)
                elif self._may_start(job, seat):
                    self._start(job, seat)
                    self._overtaken += first_wait is not None
                else:
                    placing.add(job.id)
            elif seat.kind == "placement":
                placing.add(job.id)
            elif seat.kind == "start":
                placing.add(job.id)
                first_wait = first_wait or (job, seat)
            else:
                if seat.kind == "autoscaler" and len(placing) < MAX_DEMAND:
                    placing.add(job.id)
                else:
                    refused.append(job.request)
                if first_wait is None:
                    first_wait = (job, seat)
                    self._held_up, self._overtaken = job, self._overtaken * (job is self._held_up)
                if self._overtaken >= MAX_OVERTAKING:
                    break
        for job_id in self._asked.keys() - considered:
            self._engine.release(self._asked.pop(job_id)[0])
        if refused or (first_wait and first_wait[1].kind == "autoscaler") or self._services.nesting.wait():
            self.idle.dismiss_all()
        # Plain waits for a full machine follow from the journal, and would double its size.
        if first_wait and first_wait[1] != first_wait[0].wait and self._is_news(*first_wait):
            self._run.record(ev.JobWaiting(time.time(), first_wait[0].id, first_wait[1]))

    def withdraw(self) -> None:
        """The run is ending."""
        while self._asked:
            self._engine.release(self._asked.popitem()[1][0])
        self.idle.dismiss_all()
        if self._checks:
            self._checks.withdraw()

    def _wait_for_files(self, job: Job) -> Wait | None:
        if not self._engine.forks_here or not self._state.live or self.idle.find(job.request):
            return None
        wait = open_files.wait_for(len(self._services.workers.owners), len(job.request.bundles))
        if wait:
            self._run.note(
                "warning", "open-files", f"Fewer run at once than would fit. {open_files.advice()}"
            )
        return wait

    def _idle_seat(self, job: Job) -> Seat | None:
        seat = self.idle.find(job.request)
        if seat and self._checks and all(node.id != seat.slots[0].node for node in self._engine.nodes()):
            self.idle.dismiss_all()  # Its node is being drained.
            return None
        return seat

    def _may_start(self, job: Job, seat: Seat) -> bool:
        if self._checks and not self._checks.passed(seat.slots):
            return False
        return self._services.ledger.ready_to_resume(job)

    def _is_news(self, job: Job, wait: Wait) -> bool:
        routine = wait.kind == "concurrency" or (wait.kind == "resources" and not self._engine.is_nested)
        return not routine or job.wait is not None or bool(job.reason and "pause_s" in job.reason.facts)

    def _reserve(self, job: Job) -> Seat | Wait:
        key, request = self._asked.get(job.id) or (self._services.workers.new_key(), job.request)
        if request != job.request:
            self._engine.release(key)
            key = self._services.workers.new_key()
        self._asked[job.id] = (key, job.request)
        if self._checks:
            self._checks.begin(job.request)
        slots = self._engine.reserve(key, job.request)
        return slots if isinstance(slots, Wait) else Seat(key, slots)

    def _start(self, job: Job, seat: Seat) -> None:
        plan = self._services.policy.plan(job)
        if plan.env:
            check_variables(plan.env)
        if seat.idle_worker is None:
            del self._asked[job.id]
        else:
            self.idle.take(seat.idle_worker)
            if job.id in self._asked:
                self._engine.release(self._asked.pop(job.id)[0])
        if plan.gang:
            seat = replace(seat, slots=in_rank_order(job.request, seat.slots))
        if (nodes := self._engine.nodes()) != self._state.nodes:
            self._run.record(ev.NodesChanged(time.time(), nodes))
        # Drawn for each attempt, so that one which goes on from a checkpoint doesn't repeat its numbers.
        seed = int.from_bytes(os.urandom(4), "little") >> 1 if plan.seed is None else plan.seed
        number = len(job.attempts) + 1
        self._run.record(ev.AttemptStarted(time.time(), job.id, number, seat.slots, job.resume_from, seed))
        gang = self._services.gangs[job.id] = Gang(self._services, job, plan, seat, self._on_end)
        gang.start()

    def _on_end(self, gang: Gang) -> None:
        if gang.failures and not self._interrupts.shutting_down and _may_be_a_shutdown(gang):
            self._run.reactor.call_later(SIGNAL_LAG_S, partial(self._settle, gang))
        else:
            self._settle(gang)

    def _settle(self, gang: Gang) -> None:
        job, now = gang.job, time.time()
        del self._services.gangs[job.id]
        if gang.reusable_worker is None:
            self._engine.release(gang.seat.key)
        else:
            self.idle.add(gang.reusable_worker, gang)
        self._services.memory.on_attempt_ended(gang)
        shutdown = self._interrupts.shutting_down
        failure, later = _blame(gang, shutdown) if gang.failures else (None, ())
        self._services.ledger.discard_uploads_of(job)
        self._run.record(ev.AttemptEnded(now, job.id, failure, later, gang.peak_memory, gang.returned))
        if failure and (error := _storage_breakdown(failure, self._run.storage, job)):
            # Every other job would fail in turn. Ending the run leaves them all for a restore, at no charge.
            if job.status == "RUNNING":
                self._run.record(
                    ev.JobRequeued(now, job.id, Reason("interrupted", f"storage failed: {error.cause}"))
                )
            raise error
        if failure and not shutdown and (not job.ended or job.awaits_save):
            if times := retries.cannot_start(job):
                self._run.record(ev.JobEnded(now, job.id, "failed", Reason("error", failure.message)))
                raise WorkerStartError(times, failure.full_text())
            self._run.record(retries.on_failure(job, failure, gang.plan.retries, now))
            if pause_s := retries.pause_left(job, now):
                self._run.reactor.call_later(pause_s, self._run.wake)
        elif gang.ran_to_its_end and not job.ended:
            self._run.record(
                ev.JobEnded(now, job.id, "finished", Reason("finished", "its function returned"))
            )
        elif job.status == "RUNNING":
            reason = gang.requeue_reason or Reason("interrupted", "its workers were stopped")
            self._run.record(ev.JobRequeued(now, job.id, reason))
        self._services.ledger.prune(job)
        self._services.ledger.prune_owner_of(job.attempts[-1].resume_from)


def _storage_breakdown(failure: Failure, storage: Storage, job: Job) -> StorageError | None:
    if "storage" in failure.facts:
        error = StorageError(*failure.facts["storage"])
        if error.uri.startswith(storage.uri.partition("?")[0] + "/") and error.kind in _BREAKDOWNS:
            return error
    if storage.local_root is None:
        return None
    # A job works inside the run's folder, and its own writes can fail with any error. So we try one.
    import tempfile

    folder = os.path.join(storage.local_root, job.folder or "work")
    folder = folder if os.path.isdir(folder) else storage.local_root
    try:
        with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
            file.write(b"\0" * 8192)
    except OSError as refusal:
        if (kind := kind_of_os_error(refusal)) in _BREAKDOWNS:
            return StorageError("write", folder, kind, refusal.strerror or "")
    return None


def _may_be_a_shutdown(gang: Gang) -> bool:
    """Whether SIGTERM had a part in a failure that would cost its job something."""
    failure, later = _blame(gang, shutdown=False)
    if failure.cause == "preemption" and gang.plan.retries.preemption is None:
        return False
    texts = (each.message for each in (failure, *later))
    return bool(gang.watchdog.sent_sigterm) or any(re.search("SIGTERM|SIGHUP|Terminated", t) for t in texts)


def _blame(gang: Gang, shutdown: bool) -> tuple[Failure, tuple[Failure, ...]]:
    failure, later = retries.root_cause(gang.failures)
    notice = gang.watchdog.preemption
    saved = failure.facts.get("timed_out") is False or gang.watchdog.saved_elsewhere
    if gang.watchdog.saved_elsewhere:
        failure = replace(failure, message="It got a preemption notice, and its own run stored a checkpoint.")
    if gang.watchdog.sent_sigterm and not (gang.plan.gang or shutdown or saved):
        # Free retries would start a trial again for ever, when someone means to be rid of it.
        timed_out = "timed_out" in failure.facts
        return replace(failure, cause="worker") if timed_out else failure, later
    if notice is not None or shutdown:
        return replace(failure, cause="preemption", facts=failure.facts | (notice or {})), later
    if gang.finished and "distributed" in failure.traceback:
        hint = (
            f"By then {name_ranks(gang.finished)} had returned. Every rank must take the same number of "
            "steps, or the others wait in a collective for one that has gone."
        )
        failure = replace(failure, hint=hint)
    return failure, later

"""Reserves slots for the policy's candidates, and starts those that may start."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trialhead._core import retries
from trialhead._core.admission import concurrency_wait
from trialhead._core.pool import in_rank_order
from trialhead._core.state import Job
from trialhead._driver.executor import Executor
from trialhead._driver.gang import Reservation
from trialhead._driver.policy import Policy
from trialhead._driver.run import Run
from trialhead._model import events as ev
from trialhead._model.resources import Request, Wait
from trialhead._os import open_files
from trialhead._os.variables import check_variables

if TYPE_CHECKING:
    from trialhead._driver.node_checks import NodeChecks

MAX_OVERTAKING = 64  # Smaller jobs may pass one that doesn't fit, but not for ever.
MAX_DEMAND = 16  # An autoscaler is shown so many of the waiting jobs.
_FOR_NODES = ("autoscaler", "queue")


class Admission:
    def __init__(self, run: Run, policy: Policy, executor: Executor, start_timeout_s: float) -> None:
        self._run, self._state, self._policy, self._executor = run, run.state, policy, executor
        self._engine, self._idle, self._memory = run.workers.engine, executor.idle, executor.memory
        self._asked: dict[str, tuple[int, Request]] = {}  # Reservations of jobs that have not started.
        self._held_up: Job | None = None
        self._overtaken = 0
        self._seeds = random.Random()  # Apart from the user's, which may be seeded.
        self._checks: NodeChecks | None = None
        if self._engine.sharing:
            self._engine.sharing.introduce(run.view.name)
        if self._engine.can_grow or any(node.is_remote for node in self._engine.nodes()):
            from trialhead._driver import node_checks

            self._checks = node_checks.NodeChecks(run, start_timeout_s)

    def admit(self) -> None:
        self._idle.yield_to_other_runs()
        refused: list[Request] = []
        placing: set[str] = set()
        considered: set[str] = set()
        first_wait: tuple[Job, Wait] | None = None
        for job in self._policy.candidates():
            if job.request in refused or job.live is not None:
                continue
            if job.ended or retries.pause_left(job, self._run.now()):  # An earlier start may have ended it.
                continue
            wait = concurrency_wait(self._state, len(placing)) or self._run.nested.wait()
            if wait := wait or self._memory.wait_for(job) or self._wait_for_files(job):
                first_wait = first_wait or (job, wait)
                break
            answer = self._idle_reservation(job) or self._reserve(job)
            considered.add(job.id)
            if isinstance(answer, Reservation):
                if self._checks and (wait := self._memory.wait_on(job, answer.slots)):
                    placing.add(job.id)
                    first_wait = first_wait or (job, wait)
                elif self._may_start(job, answer):
                    self._start(job, answer)
                    self._overtaken += first_wait is not None
                else:
                    placing.add(job.id)
            elif answer.kind == "placement":
                placing.add(job.id)
            elif answer.kind == "start":
                placing.add(job.id)
                first_wait = first_wait or (job, answer)
            else:
                if answer.kind in _FOR_NODES and len(placing) < MAX_DEMAND:
                    placing.add(job.id)
                else:
                    refused.append(job.request)
                if first_wait is None:
                    first_wait = (job, answer)
                    self._held_up, self._overtaken = job, self._overtaken * (job is self._held_up)
                if self._overtaken >= MAX_OVERTAKING:
                    break
        for job_id in self._asked.keys() - considered if self._asked else ():
            self._engine.release(self._asked.pop(job_id)[0])
        if refused or (first_wait and first_wait[1].kind in _FOR_NODES) or self._run.nested.wait():
            self._idle.dismiss_all()
        # Plain waits for a full machine follow from the journal, and would double its size.
        if first_wait and first_wait[1] != first_wait[0].wait and self._is_news(*first_wait):
            self._run.record(ev.JobWaiting(self._run.now(), first_wait[0].id, first_wait[1]))

    def withdraw(self) -> None:
        """The run is ending."""
        while self._asked:
            self._engine.release(self._asked.popitem()[1][0])
        self._idle.dismiss_all()
        if self._checks:
            self._checks.withdraw()

    def _wait_for_files(self, job: Job) -> Wait | None:
        if not self._engine.forks_here or not self._state.live or self._idle.find(job.request):
            return None
        wait = open_files.wait_for(len(self._run.workers.owners), len(job.request.bundles))
        if wait:
            self._run.note(
                "warning", "open-files", f"Fewer run at once than would fit. {open_files.advice()}"
            )
        return wait

    def _idle_reservation(self, job: Job) -> Reservation | None:
        held = self._idle.find(job.request)
        if held and self._checks and all(node.id != held.slots[0].node for node in self._engine.nodes()):
            self._idle.dismiss_all()  # Its node is being drained.
            return None
        return held

    def _may_start(self, job: Job, held: Reservation) -> bool:
        if self._checks and not self._checks.passed(held.slots):
            return False
        return self._executor.ledger.ready_to_resume(job)

    def _is_news(self, job: Job, wait: Wait) -> bool:
        routine = wait.kind == "concurrency" or (wait.kind == "resources" and not self._engine.is_nested)
        return not routine or job.wait is not None or bool(job.reason and "pause_s" in job.reason.facts)

    def _reserve(self, job: Job) -> Reservation | Wait:
        key, request = self._asked.get(job.id) or (self._run.workers.new_key(), job.request)
        if request != job.request:
            self._engine.release(key)
            key = self._run.workers.new_key()
        self._asked[job.id] = (key, job.request)
        if self._checks:
            self._checks.begin(job.request)
        self._memory.announce_need(job, key)
        slots = self._engine.reserve(key, job.request)
        return slots if isinstance(slots, Wait) else Reservation(key, slots)

    def _start(self, job: Job, held: Reservation) -> None:
        plan = self._policy.plan(job)
        if plan.env:
            check_variables(plan.env)
        if held.idle_worker is None:
            del self._asked[job.id]
        else:
            self._idle.take(held.idle_worker)
            if job.id in self._asked:
                self._engine.release(self._asked.pop(job.id)[0])
        if plan.rules.gang:
            held = replace(held, slots=in_rank_order(job.request, held.slots))
        if (nodes := self._engine.nodes()) != self._state.nodes:
            self._run.record(ev.NodesChanged(self._run.now(), nodes))
        # Drawn for each attempt, so that one which goes on from a checkpoint doesn't repeat its numbers.
        seed = self._seeds.getrandbits(31) if plan.seed is None else plan.seed
        self._executor.start(job, plan, held, seed)

"""A gang's deadlines. Nothing waits silently, and nothing that was told to end outlives its grace."""

from __future__ import annotations

import math
import signal
import time
from typing import TYPE_CHECKING

from trialhead._driver.barrier import name_ranks
from trialhead._model.specs import Failure, Reason
from trialhead._model.units import format_duration
from trialhead._model.values import Values
from trialhead._os.variables import preemption_grace_s, seconds_from_env
from trialhead._worker import sigterm

if TYPE_CHECKING:
    from trialhead._driver.gang import Gang
    from trialhead._driver.services import Services

SLOW_START_S = 30.0
STACK_WAIT_S = 2.0
PASS_ON_AFTER_S = 0.5  # Workers that were sent the signal themselves must not get it twice.
_NO_STACK = "  (no answer: it is stopped, or in native code)"


class Watchdog:
    def __init__(self, gang: Gang, services: Services) -> None:
        self._gang, self._run, self._engine = gang, services.run, services.workers.engine
        self._start_timeout_s = services.settings.worker_start_timeout_s
        self._now = services.run.reactor.now
        self._began = self._now()
        self._ready_at: float | None = None
        self._kill_at = math.inf
        self._said_slow = False
        self._late_since: float | None = None  # The barrier that stacks were last asked for.
        self._warn_after_s = 0.0
        self._stacks: dict[int, str] = {}
        self._stacks_due = math.inf
        self.preemption: Values | None = None
        self.sent_sigterm: set[int] = set()  # The ranks that have said so.
        self.saved_elsewhere = False  # By a trainer inside the trial, after the notice.
        self._shutdown: Reason | None = None
        self._preempt_at = math.inf
        self._queries: dict[int, int] = {}
        self._first_informed_query = math.inf

    def kill_after(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, self._now() + seconds)

    def on_ready(self) -> None:
        if len(self._gang.job.attempts[-1].workers) == len(self._gang.slots):
            self._ready_at = self._now()

    def tick(self) -> None:
        now, gang, plan = self._now(), self._gang, self._gang.plan
        if now >= self._kill_at:
            self._on_grace_over()
        elif self._kill_at < math.inf and not gang.reports.saving:
            return
        elif now >= self._preempt_at:
            self._preempt("and no checkpoint came in time", timed_out=True)
        elif self._ready_at is None:
            self._check_start(now - self._began)
        elif plan.timeout_s is not None and now - self._ready_at > plan.timeout_s:
            message = f"It ran longer than {plan.timeout_setting}={plan.timeout_s:g} and was killed."
            gang.fail(Failure("timeout", message, facts={plan.timeout_setting: plan.timeout_s}))
        if (since := gang.barrier.since()) is not None and not gang.stopped:
            self._check_late_ranks(since, now)

    def _on_grace_over(self) -> None:
        self._kill_at = math.inf
        if self._gang.reports.saving:
            self._gang.fail(Failure("timeout", "It was told to save and end, and had not done so in time."))
        self._gang.kill()

    def _check_start(self, waited: float) -> None:
        timed_out = waited > self._start_timeout_s
        if not timed_out and (waited < SLOW_START_S or self._said_slow):
            return
        gang = self._gang
        if gang.stopped or gang.failures:  # Some of its workers may be gone already.
            return
        rank = next(rank for rank in range(len(gang.slots)) if rank not in gang.job.attempts[-1].workers)
        phase = self._engine.phase(gang.workers[rank])
        node = next((n.host for n in self._run.state.nodes if n.id == gang.slots[rank].node), "its node")
        text = (
            f"A worker on {node} is not ready after {format_duration(waited)}: it is alive, and is {phase}."
        )
        limit = f"worker_start_timeout_s={self._start_timeout_s:g}"
        if timed_out:
            facts = {"worker_start_timeout_s": self._start_timeout_s, "phase": phase, "node": node}
            hint = f"If it needs longer, raise {limit} in trialhead.init."
            gang.fail(Failure("start", text, rank, hint=hint, facts=facts))
        else:
            self._said_slow = True
            message = f"{text} Waiting up to {limit}."
            self._run.note(
                "warning", "worker-start-slow", message, gang.job.id, phase=phase, node=node, s=waited
            )

    def _check_late_ranks(self, since: float, now: float) -> None:
        timeout_s = seconds_from_env("RAY_TRAIN_COLLECTIVE_TIMEOUT_S", math.inf)
        if since != self._late_since:
            self._late_since, self._stacks_due = since, math.inf
            self._warn_after_s = min(timeout_s, seconds_from_env("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", 60))
        barrier, waited = self._gang.barrier, now - since
        if self._stacks_due == math.inf:
            if waited >= self._warn_after_s:
                self._stacks, self._stacks_due = {}, now + STACK_WAIT_S
                self._gang.signal(signal.SIGURG, barrier.late())
            return
        if now < self._stacks_due and not set(barrier.late()) <= set(self._stacks):
            return
        self._stacks_due, self._warn_after_s = math.inf, min(timeout_s, waited * 2)
        text = (
            f"After {format_duration(waited)}, {barrier.describe_waiting()} for {name_ranks(barrier.late())}."
        )
        stacks = "".join(
            f"\nRank {rank} is at:\n{self._stacks.get(rank, _NO_STACK)}" for rank in barrier.late()
        )
        facts = {"late": barrier.late(), "waited_s": waited, "stacks": dict(self._stacks)}
        if waited >= timeout_s:
            text += f" That is past RAY_TRAIN_COLLECTIVE_TIMEOUT_S={timeout_s:g}."
            self._gang.fail(Failure("timeout", text, barrier.late()[0], hint=stacks.lstrip(), facts=facts))
        else:
            self._run.note("warning", "late-rank", text + stacks, self._gang.job.id, **facts)

    def on_stack(self, rank: int, text: str) -> None:
        self._stacks[rank] = text.rstrip()

    def on_shutdown(self, reason: Reason) -> None:
        """The driver must end. The gang gets the notice, and stops at its next checkpoint."""
        gang, self._shutdown = self._gang, reason
        if self._ready_at is None:
            gang.stop(reason)
        elif not gang.stopped:
            for rank in range(len(gang.slots)):
                self.on_preemption_notice(rank)
            self._run.reactor.call_later(PASS_ON_AFTER_S, self._pass_on_sigterm)

    def _pass_on_sigterm(self) -> None:
        """For the user's own handlers."""
        gang = self._gang
        if not gang.stopped and not gang.reports.told_to_end:
            unaware = [rank for rank in range(len(gang.slots)) if rank not in self.sent_sigterm]
            gang.signal(signal.SIGTERM if gang.plan.gang else sigterm.PASS_ON, unaware)

    def on_preemption_notice(
        self, rank: int, deadline_ms: int | None = None, by_sigterm: bool = False
    ) -> None:
        gang = self._gang
        if by_sigterm:
            self.sent_sigterm.add(rank)
        if self.preemption is None:
            grace_s = preemption_grace_s()
            if deadline_ms is not None:
                grace_s = deadline_ms / 1000 - time.time()
            elif grace_s < math.inf:
                deadline_ms = int((time.time() + grace_s) * 1000)
            self.preemption, self._preempt_at = (
                {"deadline_ms": deadline_ms, "nodes": {}},
                self._now() + grace_s,
            )
            self._first_informed_query = max(self._queries.values(), default=0) + 1
            gang.reports.instead_of_next_commit_reply = lambda: self._preempt(
                "and a checkpoint is stored", False
            )
        ranks = self.preemption["nodes"].setdefault(gang.slots[rank].node, [])
        if rank not in ranks:
            ranks.append(rank)

    def preemption_seen_by(self, rank: int) -> Values | None:
        self._queries[rank] = self._queries.get(rank, 0) + 1
        return self.preemption if self._queries[rank] >= self._first_informed_query else None

    def _preempt(self, outcome: str, timed_out: bool) -> None:
        assert self.preemption is not None
        self._preempt_at = math.inf
        if self._shutdown:
            self._gang.stop(Reason("interrupted", f"{self._shutdown}, {outcome}"))
            return
        ranks = [rank for on_node in self.preemption["nodes"].values() for rank in on_node]
        message = f"A preemption notice came for {name_ranks(ranks)}, {outcome}."
        if self.sent_sigterm and not self._gang.plan.gang:
            message = f"The trial was sent SIGTERM, {outcome}."
        self._gang.fail(Failure("preemption", message, ranks[0], facts={"timed_out": timed_out}))

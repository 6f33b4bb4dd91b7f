"""The decisions that a policy can take. Each is journalled with its reason, then carried out."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from trialhead._core.admission import concurrency_wait
from trialhead._core.pool import Pool
from trialhead._core.state import Job, StoredCheckpoint
from trialhead._driver.services import Services
from trialhead._model import events as ev
from trialhead._model.resources import Node, Request, Slot
from trialhead._model.specs import Reason


class Jobs:
    def __init__(self, services: Callable[[], Services]) -> None:
        self._get_services = services  # A policy exists before the run does, to replay its history.

    def end(self, job: Job, reason: Reason, save: bool = False) -> None:
        """With `save`, a job that is at a report saves a checkpoint first."""
        services = self._get_services()
        gang = services.gangs.get(job.id)
        at_report = gang is not None and gang.reports.deciding
        if gang and at_report:
            save = gang.reports.save_wanted = save or gang.reports.save_wanted
        outcome: ev.JobOutcome = "finished" if job.attempts or reason.facts.get("by") else "cancelled"
        services.run.record(ev.JobEnded(time.time(), job.id, outcome, reason, at_report, at_report and save))
        if gang is None:
            services.ledger.prune(job)
        elif not at_report and not gang.reports.told_to_end:
            gang.stop()

    def pause(self, job: Job, reason: Reason) -> None:
        """A running job ends its attempt at its next report."""
        self._get_services().run.record(ev.JobPaused(time.time(), job.id, reason))

    def save(self, job: Job) -> None:
        """Asks a job that is at a report to save a checkpoint before it goes on or ends."""
        gang = self._get_services().gangs.get(job.id)
        if gang and gang.reports.deciding:
            gang.reports.save_wanted = True

    def is_saving(self, job: Job) -> bool:
        gang = self._get_services().gangs.get(job.id)
        return gang is not None and (gang.reports.saving or gang.reports.save_wanted)

    def may_still_save(self, job: Job) -> bool:
        """Whether its live attempt could yet commit a checkpoint."""
        gang = self._get_services().gangs.get(job.id)
        at_its_end = gang is not None and (gang.reports.deciding or gang.reports.told_to_end)
        return gang is not None and (self.is_saving(job) or not at_its_end)

    def nodes(self) -> tuple[Node, ...]:
        """As they are now. The run's state has them as they were when an attempt last started."""
        return self._get_services().workers.engine.nodes()

    def check(self, request: Request, setting: str, kept: Sequence[Slot] = ()) -> None:
        self._get_services().workers.engine.check(request, setting, kept)

    def check_nested(self, kept: Sequence[Slot]) -> None:
        self._get_services().nesting.check(kept)

    def set_blocked(self, slots: Sequence[Slot]) -> None:
        """Lets the run that this one is nested in see a deadlock between its trials."""
        self._get_services().workers.engine.set_blocked(slots)

    def restart_at_next_checkpoint(self, job: Job, reason: Reason) -> None:
        gang = self._get_services().gangs[job.id]
        if gang.reports.instead_of_next_commit_reply is None:
            gang.reports.instead_of_next_commit_reply = partial(gang.stop, reason)

    def prune(self, checkpoint: StoredCheckpoint) -> None:
        """Applies retention again, after this checkpoint's score or use has changed."""
        self._get_services().ledger.prune_owner_of(checkpoint.id)

    def prune_finished(self) -> None:
        self._get_services().ledger.prune_finished()

    def has_room(self, request: Request) -> bool:
        """Whether a new job like this would start now, or would make an autoscaler add a node."""
        services = self._get_services()
        state = services.run.state
        if concurrency_wait(state, len(state.pending)):
            return False
        taken = (slot for gang in services.gangs.values() for slot in gang.seat.slots)
        free = Pool(services.workers.engine.nodes(), taken).place(request) is not None
        return free or services.workers.engine.can_grow or not state.live

"""Clones that a scheduler has asked for, and that wait for a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from trialhead._core.state import Job
from trialhead._driver.run import RunView
from trialhead._model import commands as cmd
from trialhead._model.specs import Reason
from trialhead.tune.experiment import Trial

_PREFIX = "clone/"


class _Clone(NamedTuple):
    donor: str
    config: dict[str, Any]
    reason: Reason
    iteration: int  # The donor's checkpoint must be at least this recent.


class Clones:
    """A wait is journalled. If a kill costs the donor its save, the donor repeats those steps first."""

    def __init__(self, run: RunView, trial_of: Callable[[Job], Trial]) -> None:
        self._run, self._state, self._trial_of = run, run.state, trial_of
        self._waiting: dict[str, _Clone] = {}

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._waiting

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def restore(self) -> None:
        for name, saved in self._state.plugins.items():
            if name.startswith(_PREFIX) and saved:
                donor, config = saved["donor"], self._run.objects.revive(saved["config"])
                reason = Reason(saved["kind"], saved["message"], saved["facts"])
                self._waiting[name.removeprefix(_PREFIX)] = _Clone(donor, config, reason, saved["iteration"])

    def save_due_at(self, donor: Job) -> int:
        """The iteration that a class trainable is saving, or should have saved when it paused. Else 0."""
        if not donor.row_count:
            return 0
        source = donor.resume_from
        borrowed = source is not None and self._run.view.every_checkpoint[source].job != donor.id
        just_cloned = borrowed and source != donor.attempts[-1].resume_from
        due = self._is_saving(donor.id) or (donor.status == "PAUSED" and not just_cloned)
        return donor.last_row.report.iteration if due else 0

    def holds(self, job: Job) -> bool:
        """A clone can't start yet. Nor can its donor, whose next checkpoint would be taken instead."""
        waiting = self._waiting
        return bool(waiting) and (
            job.id in waiting or any(clone.donor == job.id for clone in waiting.values())
        )

    def add(
        self, job: Job, donor: Job, config: dict[str, Any], reason: Reason, iteration: int
    ) -> cmd.Commands:
        clone = self._waiting[job.id] = _Clone(donor.id, config, reason, iteration)
        if self._must_wait(job, clone):
            saved = {"donor": donor.id, "config": self._run.objects.capture(config), "iteration": iteration}
            saved |= {"kind": reason.kind, "message": reason.message, "facts": reason.facts}
            yield cmd.SaveState(_PREFIX + job.id, saved)

    def discard(self, trial_id: str) -> cmd.Commands:
        self._waiting.pop(trial_id, None)
        if self._state.plugins.get(_PREFIX + trial_id):
            yield cmd.SaveState(_PREFIX + trial_id, {})

    def apply(self) -> cmd.Commands:
        """Makes those that need wait no longer."""
        for trial_id, clone in list(self._waiting.items()):
            job = self._run.view.every_job[trial_id]
            if trial_id not in self._waiting or (not job.ended and self._must_wait(job, clone)):
                continue
            del self._waiting[trial_id]
            if not job.ended and (source := self._run.view.every_job[clone.donor].resume_from) is not None:
                yield cmd.Clone(job.id, clone.reason, self._run.objects.capture(clone.config), source)
                self._trial_of(job).config = clone.config
            yield from self.discard(trial_id)

    def donors_to_rerun(self) -> list[Job]:
        behind = {
            c.donor: self._run.view.every_job[c.donor] for c in self._waiting.values() if self._is_behind(c)
        }
        return [donor for donor in behind.values() if donor.live is None]

    def has_caught_up(self, job: Job) -> bool:
        """Whether its latest report is one whose save was lost, and that a clone waits for."""
        return not self._is_saving(job.id) and any(
            clone.donor == job.id
            and self._is_behind(clone)
            and job.last_row.report.iteration >= clone.iteration
            for clone in self._waiting.values()
        )

    def _must_wait(self, job: Job, clone: _Clone) -> bool:
        """Until neither trial can still commit a checkpoint that would change the clone's source."""
        own = self._run.attempt_of(job.id)
        return self._is_saving(clone.donor) or bool(own and own.may_still_save) or self._is_behind(clone)

    def _is_saving(self, job: str) -> bool:
        attempt = self._run.attempt_of(job)
        return attempt is not None and attempt.saving

    def _is_behind(self, clone: _Clone) -> bool:
        source = self._run.view.every_job[clone.donor].resume_from
        row = None if source is None else self._run.view.every_checkpoint[source].row
        return (
            not self._run.view.every_job[clone.donor].ended
            and (row.report.iteration if row else 0) < clone.iteration
        )

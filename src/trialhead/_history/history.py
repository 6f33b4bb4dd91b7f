"""A run as its readers see it, whether it is live, finished or was killed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from trialhead._core import fold
from trialhead._core.recovery import DRIVER_GONE
from trialhead._core.state import Job, Row, RunState, StoredCheckpoint
from trialhead._history.cut_off import unwritten_events
from trialhead._history.sweeps import check_sweep_exists, locate_sweep
from trialhead._journal import JournalDamagedError, lease_holder, read_journal
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model.checks import check_type
from trialhead._model.layout import sweep_address
from trialhead._model.specs import Reason
from trialhead._storage import Storage, open_storage

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory


class History:
    """A run's state, where it is stored, and the objects behind its opaque values."""

    written_by: Literal["trialhead", "Ray"] = "trialhead"

    def __init__(
        self,
        state: RunState,
        storage: Storage,
        objects: Objects,
        *,
        driver_alive: bool = True,
        notices: Sequence[str] = (),
        damage: JournalDamagedError | None = None,
    ) -> None:
        self.state, self.storage, self.objects = state, storage, objects
        self.driver_alive, self.notices, self.damage = driver_alive, notices, damage
        self._staging: TemporaryDirectory[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_state, (self.state, self.storage, self.objects.trusted)

    def apply(self, event: ev.Event) -> None:
        fold.apply(self.state, event)

    def settle(self) -> None:
        """Lets finished work leave `state`. The driver calls it between turns."""

    @property
    def every_job(self) -> Mapping[str, Job]:
        """By id, in the order of creation. `state.jobs` may lack those that have ended."""
        return self.state.jobs

    @property
    def every_checkpoint(self) -> Mapping[int, StoredCheckpoint]:
        """`state.checkpoints` may lack those that are gone, and those of jobs that have left it."""
        return self.state.checkpoints

    def job_at(self, index: int) -> Job:
        return next(itertools.islice(self.state.jobs.values(), index, None))

    def rows(self, job: Job) -> Sequence[Row]:
        return job.rows

    @property
    def name(self) -> str:
        return self.state.created.name if self.state.created else ""

    @property
    def address(self) -> str:
        """The path by which readers and `Tuner.restore` find this sweep."""
        number = self.state.only_sweep
        return self.storage.uri if number is None else sweep_address(self.storage.uri, number)

    @property
    def outcome(self) -> ev.RunOutcome | Literal["running", "unknown"]:
        stopped = self.state.drivers[-1].stopped if self.state.drivers else None
        if stopped is not None:
            return stopped.outcome
        return "running" if self.driver_alive else "interrupted"

    @property
    def standing(self) -> str:
        """The outcome as people mean it. A driver also finishes when its one training job has failed."""
        if self.damage:
            return "damaged"
        training = next(iter(self.state.jobs.values()), None) if self.state.kind == "train" else None
        failed = self.outcome == "finished" and training is not None and training.status == "ERROR"
        return "failed" if failed else self.outcome

    @property
    def stop_reason(self) -> Reason | None:
        """Why the latest driver stopped. None while it runs."""
        stopped = self.state.drivers[-1].stopped if self.state.drivers else None
        if stopped is not None:
            return stopped.reason
        return None if self.driver_alive else DRIVER_GONE

    @property
    def unreadable(self) -> tuple[str, ...]:
        """A sentence for each part of the run that could not be read."""
        return (str(self.damage),) if self.damage else ()

    def jobs(self) -> list[Job]:
        """The jobs that count as results: all but those that were cancelled before they started."""
        return [job for job in self.state.jobs.values() if not job.cancelled]

    def waiting_for(self, job: Job) -> str | None:
        """What stands between the job and its next start. None if it runs or has ended."""
        from trialhead._core.admission import wait_of

        if job.status not in ("PENDING", "PAUSED"):
            return None
        wait = wait_of(self.state, job) if self.outcome == "running" else None
        return wait.detail if wait else "the run to be restored"

    def path_of(self, job: Job) -> str:
        """The job's folder, on the run's filesystem."""
        return f"{self.storage.path}/{job.folder}" if job.folder else self.storage.path

    def local_root(self) -> str:
        """The run's folder or, if that is remote, a stand-in on this machine that the driver uploads."""
        if self.storage.local_root is not None:
            return self.storage.local_root
        if self._staging is None:
            import tempfile

            self._staging = tempfile.TemporaryDirectory(prefix="trialhead-", ignore_cleanup_errors=True)
        return self._staging.name


def open_run(
    path: str | os.PathLike[str], filesystem: Any = None, tolerant: bool = False, trust: bool = False
) -> History:
    """Reads a run's journal. Nothing is written or imported, and without `trust` nothing is unpickled.

    With `tolerant`, a damaged journal gives the run as it was up to `damage`.
    """
    check_type("trust", trust, bool, "True or False")
    storage, number = locate_sweep(open_storage(path, filesystem))
    # Asked before and after, so that a driver which ends or starts meanwhile isn't taken for a killed one.
    alive = lease_holder(storage) is not None
    journal = read_journal(storage, tolerant=tolerant)
    state = fold.replay(journal, number)
    check_sweep_exists(state, storage)
    if state.drivers and state.drivers[-1].stopped is None:
        alive = alive or lease_holder(storage) is not None
    alive, state.in_other_sweep = alive and not state.in_other_sweep, False
    if not alive:
        for event in unwritten_events(state, storage):
            fold.apply(state, event)
    objects = Objects(storage, journal.secrets, trusted=trust, reveals=False)
    return History(
        state, storage, objects, driver_alive=alive, notices=journal.notices, damage=journal.damage
    )


def _from_state(state: RunState, storage: Storage, trusted: bool = True) -> History:
    return History(state, storage, Objects(storage, trusted=trusted, reveals=False), driver_alive=False)

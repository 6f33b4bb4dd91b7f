"""A run as its readers see it, whether it is live, finished or was killed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from operator import not_
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from trialhead._core.recovery import DRIVER_GONE
from trialhead._core.state import Driver, Job, Row, RunState
from trialhead._history import snapshot
from trialhead._history.archive import Archive
from trialhead._history.catalog import JobList
from trialhead._history.pages import Pages
from trialhead._journal import JournalDamagedError, JournalWriter, Position, read_journal
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model.layout import sweep_address
from trialhead._model.specs import Reason, RunSpec
from trialhead._model.values import Opaque
from trialhead._storage import Storage

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

SNAPSHOT_EVERY = 20_000  # Events. A reader folds about so many in a tenth of a second.
SMALL_RUN_BYTES = 4 << 20  # Of journal. In memory it takes about five times that.
MAX_KEPT_BYTES = 16 << 20


class History(Archive):
    """All of a run, where it is stored, and the objects behind its opaque values.

    A driver gives its `journal`. On a disk, the history then keeps its pages and snapshots beside it.
    """

    written_by: Literal["trialhead", "Ray"] = "trialhead"

    def __init__(
        self, state: RunState, storage: Storage, objects: Objects, journal: JournalWriter | None = None
    ) -> None:
        self._journal = journal if storage.local_root is not None else None
        pages = Pages(f"{storage.local_root}/{snapshot.PAGES}" if self._journal else None)
        super().__init__(state, pages, partial(read_journal, storage))
        self.storage, self.objects = storage, objects
        self.driver_alive = True
        self.notices: Sequence[str] = ()  # What the journal's reader passed over at no loss.
        self.damage: JournalDamagedError | None = None
        self._snapshot_due = SNAPSHOT_EVERY
        self._staging: TemporaryDirectory[str] | None = None

    def __copy__(self) -> History:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle stands alone, so it has every job, checkpoint and row, and their large arrays."""
        state = replace(self.state, jobs=dict(self.every_job), checkpoints=dict(self.every_checkpoint))
        rows = [list(self.rows(job)) for job in state.jobs.values()]
        reports = ((row.report.metrics, row.report.other_ranks) for row in chain.from_iterable(rows))
        files = self.objects.number_files(chain(reports, *map(self._final_values, state.jobs.values())))
        return _unpickle, (state, rows, self.storage, self.objects.trusted, dict(files))

    def _final_values(self, job: Job) -> Iterator[Any]:
        """What its result has, apart from the dataframes."""
        yield job.returned, job.last and job.last.report.metrics
        yield job.parent and Opaque("", digest=job.parent.curve)
        yield from (self.every_checkpoint[number].metrics() for number in job.checkpoints)

    def _keep_final_numbers(self) -> None:
        """Without links, a few outlive a temporary run folder in memory. The best trials' come first."""
        jobs, room = self.all_jobs, MAX_KEPT_BYTES
        if objective := self.spec.objective:
            scored = jobs.where("value", lambda value: value is not None and value == value)
            best_first = scored.sorted_by("value", reverse=objective.mode == "max")
            jobs = jobs.at(chain(best_first.indexes, jobs.without(scored).indexes))
        for name, data in self.objects.number_files(chain.from_iterable(map(self._final_values, jobs))):
            if (room := room - len(data)) < 0:
                break
            self.objects.kept[name] = data

    def settle(self) -> None:
        # Paging out a small run would save little, and its summary would load it all again.
        if self.pages.end or not (self._journal and 0 < self._journal.appended < SMALL_RUN_BYTES):
            super().settle()
        if self.events >= self._snapshot_due:
            self._save_snapshot()

    def driver_stopped(self) -> None:
        """The driver calls it when its last event is flushed."""
        self.driver_alive = False
        if self.pages.end:
            self._save_snapshot()
        if self._journal and self.objects.has_new_numbers and not self.objects.link_numbers():
            self._keep_final_numbers()
        self._journal = None

    def _save_snapshot(self) -> None:
        if not (self._journal and self._journal.history().is_read and (root := self.storage.local_root)):
            return  # During a restore's replay, it stays due.
        live_work = len(self.state.jobs) + len(self.state.checkpoints)  # Each snapshot writes it again.
        self._snapshot_due = self.events + max(SNAPSHOT_EVERY, 10 * live_work)
        positions: list[Position] = []
        self._journal.tell_position(positions.append)  # On a disk, at once.
        if positions and positions[0].records == self.events:
            snapshot.save(self, root, positions[0])

    @property
    def spec(self) -> RunSpec:
        return self.state.spec

    @property
    def kind(self) -> ev.RunKind:
        return self.state.kind

    @property
    def drivers(self) -> list[Driver]:
        return self.state.drivers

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
        training = next(iter(self.all_jobs), None) if self.kind == "train" else None
        failed = self.outcome == "finished" and training is not None and training.status == "ERROR"
        return "failed" if failed else self.outcome

    @property
    def stop_reason(self) -> Reason | None:
        """Why the latest driver stopped. None while it runs."""
        stopped = self.state.drivers[-1].stopped if self.state.drivers else None
        if stopped is not None:
            return stopped.reason
        return None if self.driver_alive else DRIVER_GONE

    def clock(self, now: float) -> float:
        """Time stands still for a run that has no driver."""
        return now if self.outcome == "running" or not self.drivers else self.drivers[-1].last_event_at

    @property
    def unreadable(self) -> tuple[str, ...]:
        """A sentence for each part of the run that could not be read."""
        return (str(self.damage),) if self.damage else ()

    def jobs(self) -> JobList:
        """The jobs that count as results: all but those that were cancelled before they started."""
        jobs = self.all_jobs
        return jobs.where("cancelled", not_) if any(jobs.values("cancelled")) else jobs

    def searched(self) -> JobList:
        """All jobs but the runs that confirm the leaders."""
        jobs, confirmation = self.all_jobs, self.state.confirmation
        return jobs.without(jobs.at(confirmation.indexes)) if confirmation else jobs

    @property
    def searches_planned(self) -> int | None:
        """How many jobs are planned, but for the runs that confirm the leaders."""
        planned, confirmation = self.spec.planned_jobs, self.state.confirmation
        return planned - len(confirmation.runs) if planned and confirmation else planned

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


def _unpickle(
    state: RunState,
    rows: list[list[Row]],
    storage: Storage,
    trusted: bool,
    files: dict[str, bytes] | None = None,
) -> History:
    run = History(state, storage, Objects(storage, trusted=trusted, reveals=False))
    run.driver_alive, run.objects.kept = False, files or {}
    for job, its_rows in zip(state.jobs.values(), rows, strict=True):
        run.adopt(job, its_rows)
    for checkpoint in state.checkpoints.values():
        run.catalog.describe_checkpoint(checkpoint, state.jobs[checkpoint.job])
    return run

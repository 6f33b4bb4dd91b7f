"""What a run looks like after some events. Only `fold.apply` changes it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from trialhead._model import events as ev
from trialhead._model.resources import Node, Request, Slot, Wait
from trialhead._model.specs import Failure, Reason, RunSpec, StoredFile
from trialhead._model.values import Values

Status = Literal["PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"]
CheckpointState = Literal["uploading", "present", "deleting", "deleted", "missing", "damaged"]


class Attempt(Struct, gc=False):
    number: int
    driver: int  # Index into `RunState.drivers`, which says what version of the code ran.
    queued_at: float
    started_at: float
    slots: tuple[Slot, ...]
    resume_from: int | None
    start_iteration: int
    start_total_s: float
    config: Values = {}  # What its workers were given.
    workers: dict[int, ev.WorkerReady] = {}
    reports: int = 0
    ended_at: float | None = None
    failure: Failure | None = None
    later_failures: tuple[Failure, ...] = ()
    peak_memory: int = 0
    seed: int | None = None


class Row(Struct, gc=False):
    """A report that counts in the results."""

    report: ev.Reported
    attempt: Attempt
    config: Values  # Its attempt's.
    done: bool = False


class StoredCheckpoint(Struct, gc=False):
    id: int
    job: str
    path: str
    begun_at: float
    by_user: bool = False
    state: CheckpointState = "uploading"
    committed_at: float | None = None
    files: tuple[StoredFile, ...] = ()
    size: int = 0
    row: Row | None = None  # The report that it belongs to.
    rows: int = 0  # How many rows the job had then.
    validation: Literal["pending", "validated", "failed", "timeout"] | None = None
    validation_values: Values = {}  # Its arguments while pending, then its metrics.
    borrowers: int = 0  # Other jobs that will resume from it.
    last_seen_at: float | None = None
    gone_at: float | None = None
    reason: Reason | None = None  # Why it is gone.
    traced: bool = False  # See `CheckpointDeleting`.
    unconfirmed: bool = False  # See `CheckpointDeleted`.

    def metrics(self) -> Values:
        reported = self.row.report.metrics if self.row else {}
        return {**reported, **self.validation_values} if self.validation == "validated" else reported


class Job(Struct, gc=False):
    id: str
    index: int
    name: str
    folder: str
    tag: str
    config: Values  # What its next attempt gets.
    varied: Values
    request: Request
    submitted_at: float
    queued_at: float
    suggestion: Values | None = None  # From a searcher. The repeats of one config share it.
    status: Status = "PENDING"  # Follows the decision; the workers may take a moment longer to end.
    reason: Reason | None = None  # Why it ended, paused or went back to the queue.
    cancelled: bool = False  # The run ended before it ever started.
    awaits_save: bool = False
    ended_from: Status | None = None
    ended_at: float | None = None
    wait: Wait | None = None
    attempts: list[Attempt] = []
    live: Attempt | None = None
    rows: list[Row] = []  # Steps that were redone after a resume have replaced their earlier rows.
    rewind_to: int | None = None  # The live attempt's first report drops the rows from here on.
    checkpoints: list[int] = []  # The present ones, oldest first.
    checkpoints_begun: int = 0
    resume_from: int | None = None  # Its own latest checkpoint, or one cloned from another job.
    failures: dict[str, int] = {}  # By the budget that they were charged to.
    learned_memory: int | None = None
    memory: list[ev.MemorySampled] = []
    returned: Values | None = None
    linked_runs: tuple[str, ...] = ()

    @property
    def ended(self) -> bool:
        return self.status in ("TERMINATED", "ERROR")

    @property
    def row_count(self) -> int:
        return len(self.rows)

    @property
    def last_row(self) -> Row:
        """Only if it has reported."""
        return self.rows[-1]

    @property
    def result_config(self) -> Values:
        """The config that made its latest report. A resume or a scheduler may have given it another since."""
        return self.rows[-1].config if self.rows else self.config

    @property
    def failure(self) -> Failure | None:
        """What made it fail, if it did."""
        return self.attempts[-1].failure if self.status == "ERROR" and self.attempts else None


class Driver(Struct):
    started: ev.DriverStarted
    last_event_at: float
    stopped: ev.DriverStopped | None = None  # None while it runs, and after it was killed.


class RunState(Struct):
    created: ev.RunCreated | None = None
    drivers: list[Driver] = []
    spec: RunSpec = field(default_factory=RunSpec)
    nodes: tuple[Node, ...] = ()
    jobs: dict[str, Job] = {}
    checkpoints: dict[int, StoredCheckpoint] = {}
    notes: list[ev.Noted] = []
    changes: list[ev.JobChanged | ev.JobRequeued | ev.JobPaused | ev.JobReopened] = []
    plugins: dict[str, Values] = {}
    search_ended: Reason | None = None
    sweeps: list[ev.RunCreated] = []  # All that ran under this name, oldest first.
    only_sweep: int | None = None  # Which of them this state is of, from 1. None is the newest.
    in_other_sweep: bool = False  # The journal's latest events are not this sweep's.
    earlier_folders: set[str] = set()  # Of the jobs of the other sweeps.
    found_folders: set[str] = set()  # With files that aren't ours to overwrite or delete.
    # Indexes into `jobs`, in the order of arrival.
    pending: dict[str, Job] = {}
    paused: dict[str, Job] = {}
    live: dict[str, Job] = {}  # With an attempt whose workers may still exist.
    counts: dict[str, int] = {}  # Jobs by status.
    jobs_made: int = 0
    checkpoints_made: int = 0

    @property
    def kind(self) -> ev.RunKind:
        return self.created.kind if self.created else "tune"

    def elapsed_s(self, now: float | None = None) -> float:
        """Time under a driver. With `now`, the latest driver counts as still running."""
        spent = sum(driver.last_event_at - driver.started.t for driver in self.drivers)
        return spent + (now - self.drivers[-1].last_event_at if now and self.drivers else 0.0)

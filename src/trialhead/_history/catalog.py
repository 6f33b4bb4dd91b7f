"""What stays in memory about each job and checkpoint, so that a question need not load them all."""

from __future__ import annotations

import functools
import math
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple, get_args, overload

from msgspec import Struct
from msgspec.structs import astuple

from trialhead._core.score import config_key, score
from trialhead._core.state import Attempt, CheckpointState, Job, Records, StoredCheckpoint
from trialhead._history.errors import FailureDigest, failures_of, final_failure
from trialhead._history.timing import Split, split_of
from trialhead._model.specs import Failure, Objective

Column = Literal[
    "id", "status", "reason", "cancelled", "row_count", "iteration", "attempts", "drivers", "failures",
    "value", "config_key", "submitted_at", "first_report_at", "ended_at", "peak_memory", "memory_samples",
    "waiting", "start_up", "user_code", "barrier", "upload",
]  # fmt: skip
COLUMNS: tuple[Column, ...] = get_args(Column)
_PACKED: dict[str, str] = {  # The array type of each column that has one. The others are lists.
    **dict.fromkeys(("row_count", "attempts", "memory_samples"), "I"),
    **dict.fromkeys(("submitted_at", "first_report_at", "ended_at", "peak_memory"), "d"),
    **dict.fromkeys(Split.__struct_fields__, "d"),
    "cancelled": "B",
}
_STATES: tuple[CheckpointState, ...] = get_args(CheckpointState)
NOT_PAGED = -1
MAX_NAMED_DELETIONS = 4
MAX_REASONS = 4  # For which one line of code raises.


def _digest(run: Records, job: Job) -> tuple[Any, ...]:
    """The job's value for each of `COLUMNS`."""
    spec, first_report_at = run.state.spec, job.summary.first_report_at
    key = config_key(spec, job)
    return (
        job.id,
        job.status,
        job.reason and sys.intern(job.reason.kind),
        job.cancelled,
        job.row_count,
        job.last.report.iteration if job.last else 0,
        len(job.attempts),
        sum({1 << attempt.driver for attempt in job.attempts}),  # A bit for each driver that ran it.
        _shared(failures_of(job)),
        spec.objective and score(run, job, Objective(spec.objective.metric, "max")),  # As it was reported.
        key and sys.intern(key),
        job.submitted_at,
        math.inf if first_report_at is None else first_report_at,
        math.inf if job.ended_at is None else job.ended_at,
        job.peak_memory,
        len(job.memory),
        *astuple(Split() if job.live else split_of(job, 0.0)),  # A live job's times change with the clock.
    )


@functools.lru_cache(maxsize=256)
def _shared(failures: tuple[FailureDigest, ...]) -> tuple[FailureDigest, ...]:
    return failures


class Deletions(Struct):
    """The checkpoints that were deleted under one rule."""

    count: int = 0
    size: int = 0
    first: list[int] = []  # The oldest few.
    jobs: dict[str, None] = {}

    def add(self, checkpoint: StoredCheckpoint, job: Job) -> None:
        self.count, self.size = self.count + 1, self.size + checkpoint.size
        self.first = sorted([*self.first, checkpoint.id])[:MAX_NAMED_DELETIONS]
        self.jobs[job.id] = None


class Catalog:
    """Jobs are in columns, by index: about 300 bytes each. A checkpoint takes 9 bytes."""

    def __init__(self) -> None:
        self.columns: dict[Column, MutableSequence[Any]] = {
            name: array(_PACKED[name]) if name in _PACKED else [] for name in COLUMNS
        }
        self.basis = ""  # The settings that `value` and `config_key` were worked out under.
        self.index_of: dict[str, int] = {}
        self.job_pages, self.checkpoint_pages = array("q"), array("q")
        self.checkpoint_states = array("B")  # 0 where there is no such checkpoint.
        self.deletions: dict[str, Deletions] = {}  # By the reason's kind, or "unconfirmed".

    def add_job(self, job: Job) -> None:
        self.index_of[job.id] = job.index
        self.job_pages.append(NOT_PAGED)

    def describe_job(self, run: Records, job: Job) -> None:
        """A job is first described only after all earlier ones."""
        index, cells = job.index, zip(self.columns.values(), _digest(run, job), strict=True)
        if index == len(self.columns["id"]):
            for column, value in cells:
                column.append(value)
        else:
            for column, value in cells:
                column[index] = value

    def describe_checkpoint(self, checkpoint: StoredCheckpoint, job: Job) -> None:
        while len(self.checkpoint_states) <= checkpoint.id:
            self.checkpoint_states.append(0)
            self.checkpoint_pages.append(NOT_PAGED)
        code = _STATES.index(checkpoint.state) + 1
        is_new = self.checkpoint_states[checkpoint.id] != code
        if is_new and checkpoint.state == "deleted" and checkpoint.reason:
            rule = "unconfirmed" if checkpoint.unconfirmed else checkpoint.reason.kind
            self.deletions.setdefault(rule, Deletions()).add(checkpoint, job)
        self.checkpoint_states[checkpoint.id] = code

    def checkpoints_in(self, *states: CheckpointState) -> Iterator[int]:
        """Their ids, oldest first. Without `states`, those of all."""
        wanted = bytes([0, *(it in states or not states for it in _STATES)]).ljust(256, b"\0")
        flags, number = self.checkpoint_states.tobytes().translate(wanted), -1
        while (number := flags.find(1, number + 1)) >= 0:
            yield number


class JobList(Sequence[Job]):
    """Some of a run's jobs. Choosing among them and reading a column load nothing. Taking one loads it."""

    def __init__(self, catalog: Catalog, load: Callable[[int], Job], indexes: Sequence[int]) -> None:
        self._catalog, self._load, self.indexes = catalog, load, indexes

    def __len__(self) -> int:
        return len(self.indexes)

    def __iter__(self) -> Iterator[Job]:
        return map(self._load, self.indexes)

    @overload
    def __getitem__(self, place: int) -> Job: ...
    @overload
    def __getitem__(self, place: slice) -> JobList: ...
    def __getitem__(self, place: int | slice) -> Job | JobList:
        return self.at(self.indexes[place]) if isinstance(place, slice) else self._load(self.indexes[place])

    def at(self, indexes: Iterable[int]) -> JobList:
        """The run's jobs with these indexes."""
        return JobList(self._catalog, self._load, indexes if type(indexes) is range else array("I", indexes))

    def values(self, name: Column) -> Sequence[Any]:
        column = self._catalog.columns[name]
        is_whole = self.indexes == range(len(column))
        return column if is_whole else [column[index] for index in self.indexes]

    def where(self, name: Column, test: Callable[[Any], object] | None = None) -> JobList:
        """Those whose value passes `test`, or else is true."""
        passes = list(map(test, self.values(name))) if test else self.values(name)
        return self if all(passes) else self.at(list(compress(self.indexes, passes)))

    def among(self, name: Column, *wanted: object) -> JobList:
        return self.where(name, frozenset(wanted).__contains__)

    def without(self, others: JobList) -> JobList:
        unwanted = set(others.indexes)
        return self.at(index for index in self.indexes if index not in unwanted)

    def sorted_by(self, name: Column, reverse: bool = False) -> JobList:
        return self.at(sorted(self.indexes, key=self._catalog.columns[name].__getitem__, reverse=reverse))

    def failures(self) -> list[Failed]:
        """One for each attempt that failed, and for each job that failed with no attempt to blame."""
        jobs = self.where("failures")
        pairs = zip(jobs.indexes, jobs.values("failures"), strict=True)
        return [Failed(self, index, digest) for index, digests in pairs for digest in digests]


class Failed(NamedTuple):
    """One failure. Its job is loaded only if it is asked for."""

    source: JobList
    job_index: int
    digest: FailureDigest

    @property
    def is_final(self) -> bool:
        return self.digest.is_final

    @property
    def job(self) -> Job:
        return self.source._load(self.job_index)

    @property
    def attempt(self) -> Attempt:
        return self.job.attempts[self.digest.attempt]

    @property
    def failure(self) -> Failure:
        failure = final_failure(self.job) if self.is_final else self.attempt.failure
        assert failure
        return failure


def by_cause(cases: Iterable[Failed]) -> list[list[Failed]]:
    """Groups the failures that a user would call the same error, the commonest first."""
    lines = _grouped(cases, lambda digest: digest.signature)
    return sorted((group for line in lines for group in _by_message(line)), key=len, reverse=True)


def _by_message(cases: list[Failed]) -> list[list[Failed]]:
    """A line may raise for several reasons. A number that is new in every trial is no reason of its own."""
    exact = _grouped(cases, lambda digest: digest.message)
    if len(exact) <= min(MAX_REASONS, len({case.job_index for case in cases}) - 1):
        return exact
    worded = _grouped(cases, lambda digest: re.sub(r"[-+]?\d[\w.+-]*", "0", digest.message))
    return worded if len(worded) <= MAX_REASONS else [cases]


def _grouped(cases: Iterable[Failed], key: Callable[[FailureDigest], object]) -> list[list[Failed]]:
    groups: dict[object, list[Failed]] = {}
    for case in cases:
        groups.setdefault(key(case.digest), []).append(case)
    return list(groups.values())

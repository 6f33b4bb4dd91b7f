"""Folds a run's events, and moves finished work out of memory until it is asked for.

Once in `PAGE_EVERY` events, `settle` writes earlier rows, ended jobs and checkpoints that are gone to
`Pages`. So a short run stays wholly in memory, and a long one takes only what its `Catalog` does.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar, overload
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from trialhead._core import fold
from trialhead._core.state import Job, Row, RunState, StoredCheckpoint
from trialhead._history.catalog import NOT_PAGED, Catalog, JobList
from trialhead._history.pages import Codec, DamagedPageError, Pages
from trialhead._model import events as ev

PAGE_EVERY = 2000
ROWS_IN_A_PAGE = 128
_METRICS_LIKE_AN_EVENT = 16  # A wide report counts as several.
_RECENTLY_LOADED = 64
_K = TypeVar("_K")
_T = TypeVar("_T")


class _PagedRow(Struct, array_like=True, omit_defaults=True, gc=False):
    report: ev.Reported
    attempt: int
    done: bool = False
    checkpoint_name: str | None = None

    @classmethod
    def of(cls, row: Row) -> _PagedRow:
        return cls(row.report, row.attempt.number, row.done, row.checkpoint_name)

    def row_in(self, job: Job) -> Row:
        return Row(self.report, job.attempts[self.attempt - 1], self.done, self.checkpoint_name)


# A row points to its attempt, so it is stored apart from what holds it.
_ROWS = Codec(list[_PagedRow])
_JOB = Codec(tuple[Job, _PagedRow | None])
_CHECKPOINT = Codec(tuple[StoredCheckpoint, _PagedRow | None])


class Archive:
    """A job or checkpoint that anyone still holds is never loaded twice, so it always shows the present.

    `reread` gives the run's events from the first, in case a page turns out to be damaged.
    """

    def __init__(
        self, state: RunState, pages: Pages | None = None, reread: Callable[[], Iterable[ev.Event]] = tuple
    ) -> None:
        self.state, self.pages, self._reread = state, pages or Pages(), reread
        self.events = self._events_when_paged = self._weight = 0
        self._spare: Archive | None = None
        self._recent: deque[object] = deque(maxlen=_RECENTLY_LOADED)
        self._forget_all()

    def _forget_all(self) -> None:
        self.catalog = Catalog()
        self._tails: dict[str, list[Row]] = {}  # For each job in `state`, the rows after its `row_pages`.
        self._changed: dict[str, Job] = {}  # Since the catalog described them.
        self._held_jobs: WeakValueDictionary[int, Job] = WeakValueDictionary()
        self._held_checkpoints: WeakValueDictionary[int, StoredCheckpoint] = WeakValueDictionary()
        self._recent.clear()

    # Folding

    def apply(self, event: ev.Event) -> None:
        self.events += 1
        self._weight += 1
        state = self.state
        if type(event) is ev.RunCreated:
            self._begin_sweep(event)
        elif state.in_other_sweep:
            fold.apply(state, event)
        elif type(event) is ev.Reported:
            job = self._changed[event.job] = state.jobs.get(event.job) or self._bring_back(event.job)
            fold.apply(state, event)
            self._add_row(job)
            self._weight += len(event.metrics) * (1 + len(event.other_ranks)) // _METRICS_LIKE_AN_EVENT
        elif type(event) is ev.JobSubmitted:
            fold.apply(state, event)
            self.adopt(state.jobs[event.job], [])
        else:
            self._apply_other(event)

    def _begin_sweep(self, event: ev.RunCreated) -> None:
        folders = {job.folder for job in self.all_jobs} if self.state.only_sweep is None else set()
        fold.apply(self.state, event)
        if not self.state.in_other_sweep:
            self.state.other_folders |= folders
            self._forget_all()

    def _apply_other(self, event: ev.Event) -> None:
        """Whatever the event names comes back into `state` first."""
        number, owner = getattr(event, "checkpoint", None), getattr(event, "job", None)
        if owner is not None and type(event) is not ev.Noted:
            self._changed[owner] = self.state.jobs.get(owner) or self._bring_back(owner)
        named = getattr(event, "resume_from", None) if owner else number
        if named is not None and named not in self.state.checkpoints:
            checkpoint = self.state.checkpoints[named] = self._checkpoint(named)
            self._bring_back(checkpoint.job)
        fold.apply(self.state, event)
        if number is not None:
            checkpoint = self.state.checkpoints[number]
            self.catalog.describe_checkpoint(checkpoint, self.state.jobs[checkpoint.job])

    def adopt(self, job: Job, rows: list[Row]) -> None:
        """Takes in the run's next job, which is in `state` already."""
        self.catalog.add_job(job)
        self._tails[job.id], self._changed[job.id] = rows, job

    def _add_row(self, job: Job) -> None:
        """The lists are replaced rather than cut, since a `Rows` may be reading them."""
        tail, place = self._tails[job.id], job.row_count - 1
        if place != len(job.row_pages) * ROWS_IN_A_PAGE + len(tail):  # A resume has dropped rows.
            whole_pages = min(place // ROWS_IN_A_PAGE, len(job.row_pages))
            if whole_pages < len(job.row_pages):
                tail = self._load_rows(job, job.row_pages, whole_pages)
            job.row_pages = job.row_pages[:whole_pages]
            tail = self._tails[job.id] = tail[: place - whole_pages * ROWS_IN_A_PAGE]
        tail.append(job.last_row)

    def _bring_back(self, job_id: str) -> Job:
        if (job := self.state.jobs.get(job_id)) is not None:
            return job
        job = self.job_at(self.catalog.index_of[job_id])
        whole_pages = max(0, job.row_count - 1) // ROWS_IN_A_PAGE
        self._tails[job_id] = list(self.rows(job)[whole_pages * ROWS_IN_A_PAGE :])
        job.row_pages = job.row_pages[:whole_pages]
        self.state.jobs[job_id] = job
        for number in job.checkpoints:
            self.state.checkpoints[number] = self._checkpoint(number)
        return job

    # Paging out

    def settle(self) -> None:
        """Lets finished work leave `state`, if enough has gathered. The driver calls it between turns."""
        if self._weight >= max(PAGE_EVERY, len(self.state.jobs) // 4, len(self.state.checkpoints) // 4):
            self.page_out()

    def page_out(self) -> None:
        self._describe_changed()
        state, self._weight, self._events_when_paged = self.state, 0, self.events
        staying = {it.job for it in state.checkpoints.values() if _is_in_use(it)}
        staying.update(job.id for job in state.jobs.values() if not _is_finished(job))
        for checkpoint in list(state.checkpoints.values()):
            is_gone = checkpoint.state in ("deleted", "missing", "damaged") and not checkpoint.borrowers
            may_change = checkpoint.row is state.jobs[checkpoint.job].last  # That may yet become `done`.
            if checkpoint.job not in staying or (is_gone and not may_change):
                self._write_checkpoint(checkpoint)
                self._held_checkpoints[checkpoint.id] = state.checkpoints.pop(checkpoint.id)
        for job in list(state.jobs.values()):
            tail = self._tails[job.id]
            if paged := max(0, len(tail) - 1) // ROWS_IN_A_PAGE * ROWS_IN_A_PAGE:
                job.row_pages, self._tails[job.id] = self._write_rows(job, tail[:paged]), tail[paged:]
            if job.id not in staying:
                job.row_pages = self._write_job(job)
                self._held_jobs[job.index] = state.jobs.pop(job.id)
                del self._tails[job.id]
        self.pages.flush()

    def write_all(self) -> None:
        """Also gives the live work pages, though it stays in `state`. Then `resume` can bring it back."""
        self.page_out()
        for checkpoint in self.state.checkpoints.values():
            self._write_checkpoint(checkpoint)
        for job in self.state.jobs.values():
            self._write_job(job)
        self.pages.flush()

    def resume(self, events: int, jobs: Iterable[str], checkpoints: Iterable[int]) -> None:
        """Goes on where another archive's `write_all` left off, given its catalog and its pages."""
        self.events = self._events_when_paged = events
        for job_id in jobs:
            self._bring_back(job_id)
        for number in checkpoints:
            self.state.checkpoints[number] = self._checkpoint(number)

    def _write_rows(self, job: Job, rows: list[Row]) -> list[int]:
        starts = range(0, len(rows), ROWS_IN_A_PAGE)
        pages = (list(map(_PagedRow.of, rows[start : start + ROWS_IN_A_PAGE])) for start in starts)
        return [*job.row_pages, *(self.pages.append(_ROWS.encode(page)) for page in pages)]

    def _write_job(self, job: Job) -> list[int]:
        """Returns the pages that now hold all its rows but the last."""
        row_pages = self._write_rows(job, self._tails[job.id][:-1])
        parts = (
            replace(job, live=None, last=None, row_pages=row_pages),
            _PagedRow.of(job.last) if job.last else None,
        )
        self.catalog.job_pages[job.index] = self.pages.append(_JOB.encode(parts))
        return row_pages

    def _write_checkpoint(self, checkpoint: StoredCheckpoint) -> None:
        parts = replace(checkpoint, row=None), _PagedRow.of(checkpoint.row) if checkpoint.row else None
        self.catalog.checkpoint_pages[checkpoint.id] = self.pages.append(_CHECKPOINT.encode(parts))

    # Reading

    def keep_loaded(self) -> None:
        """From now on, a job that is loaded stays in memory."""
        self._recent = deque(self._recent)

    @property
    def all_jobs(self) -> JobList:
        """In the order of creation, with those that were cancelled."""
        self._describe_changed()
        return JobList(self.catalog, self.job_at, range(self.state.jobs_made))

    @property
    def every_job(self) -> Mapping[str, Job]:
        """By id, in the order of creation."""
        return _OnDemand(self.job, lambda: list(self.catalog.index_of))

    @property
    def every_checkpoint(self) -> Mapping[int, StoredCheckpoint]:
        """By id, oldest first."""
        return _OnDemand(self._checkpoint, lambda: self.catalog.checkpoints_in())

    def rows(self, job: Job) -> Sequence[Row]:
        """Its rows as they stand now. Later events don't change the sequence, and any thread may read it."""
        pages, tail = job.row_pages, self._tails.get(job.id) or [job.last_row] if job.last else []
        return Rows(lambda number: self._load_rows(job, pages, number), tail, job.row_count)

    def checkpoints_of(self, job: Job) -> Iterator[StoredCheckpoint]:
        """All that it has begun, oldest first."""
        return (
            it
            for it in map(self.every_checkpoint.get, range(*job.checkpoint_span))
            if it and it.job == job.id
        )

    def job_at(self, index: int) -> Job:
        if index >= len(ids := self.catalog.columns["id"]):
            self._describe_changed()
        if (job := self.state.jobs.get(ids[index]) or self._held_jobs.get(index)) is not None:
            return job
        job, last = self._read(_JOB, self.catalog.job_pages[index], lambda it: it.catalog.job_pages[index])
        job.last = last.row_in(job) if last else None
        job.live = job.attempts[-1] if job.attempts and job.attempts[-1].ended_at is None else None
        self._held_jobs[index] = job
        self._recent.append(job)
        return job

    def job(self, job_id: str) -> Job:
        return self.state.jobs.get(job_id) or self.job_at(self.catalog.index_of[job_id])

    def _checkpoint(self, number: int) -> StoredCheckpoint:
        if (
            checkpoint := self.state.checkpoints.get(number) or self._held_checkpoints.get(number)
        ) is not None:
            return checkpoint
        pages = self.catalog.checkpoint_pages
        if not 0 <= number < len(pages) or pages[number] == NOT_PAGED:
            raise KeyError(number)
        checkpoint, row = self._read(
            _CHECKPOINT, pages[number], lambda it: it.catalog.checkpoint_pages[number]
        )
        if row is not None:
            job = self.job(checkpoint.job)
            checkpoint.row = row.row_in(job)
            if checkpoint.rows == job.row_count and checkpoint.row.key == job.last_row.key:
                checkpoint.row = job.last
        self._held_checkpoints[number] = checkpoint
        return checkpoint

    def _load_rows(self, job: Job, pages: list[int], number: int) -> list[Row]:
        def in_spare(spare: Archive) -> int:
            return _JOB.decode(self.pages.read(spare.catalog.job_pages[job.index]))[0].row_pages[number]

        return [row.row_in(job) for row in self._read(_ROWS, pages[number], in_spare)]

    def _read(self, codec: Codec[_T], page: int, in_spare: Callable[[Archive], int]) -> _T:
        """At the first damage, the journal is folded again into a spare set of pages, in a private file."""
        try:
            return codec.decode(self.pages.read(page))
        except DamagedPageError:
            with self.pages.lock:
                if self._spare is None:
                    self.pages.go_private()
                    spare = Archive(RunState(only_sweep=self.state.only_sweep), self.pages)
                    spare.fold(islice(self._reread(), self._events_when_paged))
                    spare.write_all()
                    self._spare = spare
            return codec.decode(self.pages.read(in_spare(self._spare)))

    def fold(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            self.apply(event)
            self.settle()

    def _describe_changed(self) -> None:
        spec, catalog = self.state.spec, self.catalog
        changed, self._changed = self._changed, {}
        for job in changed.values():
            catalog.describe_job(self, job)
        basis = repr((spec.objective and spec.objective.metric, spec.delimiter, spec.repeat))
        if basis != catalog.basis:  # A restore, or `why --metric`, goes by another metric.
            catalog.basis = basis
            for job_id, index in catalog.index_of.items():
                if job_id not in changed:
                    catalog.describe_job(self, self.job_at(index))


def _is_in_use(checkpoint: StoredCheckpoint) -> bool:
    awaits_validation = checkpoint.state == "present" and checkpoint.validation == "pending"
    return checkpoint.state in ("uploading", "deleting") or checkpoint.borrowers > 0 or awaits_validation


def _is_finished(job: Job) -> bool:
    borrows = job.resume_from is not None and job.resume_from not in job.checkpoints
    return job.ended and job.live is None and not borrows


class _OnDemand(Mapping[_K, _T]):
    def __init__(self, load: Callable[[_K], _T], keys: Callable[[], Iterable[_K]]) -> None:
        self._load, self._keys = load, keys

    def __getitem__(self, key: _K) -> _T:
        return self._load(key)

    def __iter__(self) -> Iterator[_K]:
        return iter(self._keys())

    def __len__(self) -> int:
        return sum(1 for _ in self._keys())


class Rows(Sequence[Row]):
    """A job's rows, or a slice of them. It holds one page at a time."""

    def __init__(self, load_page: Callable[[int], list[Row]], tail: list[Row], count: int) -> None:
        self._load_page, self._tail, self._tail_start = load_page, tail, count - len(tail)
        self._places = range(count)
        self._page: tuple[int, list[Row]] = (-1, [])

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, self._places)

    def __reversed__(self) -> Iterator[Row]:
        return map(self._row, reversed(self._places))

    @overload
    def __getitem__(self, place: int) -> Row: ...
    @overload
    def __getitem__(self, place: slice) -> Rows: ...
    def __getitem__(self, place: int | slice) -> Row | Rows:
        if not isinstance(place, slice):
            return self._row(self._places[place])
        part = Rows(self._load_page, self._tail, 0)
        part._tail_start, part._places = self._tail_start, self._places[place]
        return part

    def _row(self, place: int) -> Row:
        if place >= self._tail_start:
            return self._tail[place - self._tail_start]
        number, offset = divmod(place, ROWS_IN_A_PAGE)
        if (page := self._page)[0] != number:
            page = self._page = number, self._load_page(number)
        return page[1][offset]

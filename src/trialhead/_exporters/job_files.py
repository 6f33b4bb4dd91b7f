"""One job's folder: its params, rows and errors."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from trialhead._core.rows import RowCursor, result_of
from trialhead._core.state import Attempt, Job, Row
from trialhead._exporters.files import has_contents, write_to
from trialhead._exporters.rows import CsvTable, JsonLines, write_params_json
from trialhead._exporters.tensorboard import EventFile
from trialhead._history import History, error_of
from trialhead._history.errors import final_failure
from trialhead._journal.objects import try_pickle
from trialhead._model.specs import Failure
from trialhead._model.values import SCALARS, Values

_NOT_THE_JOBS_FAULT = ("controller", "preemption", "memory")


class Change(NamedTuple):
    """What the loop hands to the writer, so that the writer reads nothing that may still change."""

    first: bool
    rows_stand: bool
    rows: list[Row]
    new_config: Values | None
    finished_with: Values | None
    failures: list[tuple[Attempt, Failure]]


class JobFiles:
    def __init__(self, run: History, job: Job, root: str, formats: Collection[str], restored: bool) -> None:
        self.job, self._run, self._restored = job, run, restored
        self._folder = folder = f"{root}/{job.folder}" if job.folder else root
        delimiter = run.state.spec.delimiter
        self._json = JsonLines(folder) if "json" in formats else None
        self._csv = CsvTable(folder, delimiter) if "csv" in formats else None
        self._events = EventFile(folder, job.submitted_at, delimiter) if "tensorboard" in formats else None
        self._cursor = RowCursor()
        self._config: Values | None = None
        self._attempts_ended = 0
        self._plotted: Row | None = None

    def take_change(self) -> Change:
        """On the loop."""
        job, first = self.job, self._config is None
        stands, rows = self._cursor.advance(job)
        new_config = None if job.config is self._config else job.config
        self._config = job.config
        over = job.ended and job.live is None
        ended = len(job.attempts) - (job.live is not None)
        failures = _failures_of(job) if ended != self._attempts_ended or over else []
        self._attempts_ended = ended
        return Change(first, stands, rows, new_config, job.config if over else None, failures)

    def write(self, change: Change) -> None:
        """On the writer's thread."""
        if change.new_config is not None and self._json is not None:
            write_params_json(self._folder, change.new_config)
            if self._wants_pickle("params.pkl", self._restored and change.first):
                write_params_pickle(self._run, self._folder, change.new_config)
        if self._json or self._csv or self._events:
            self._write_rows(change)
        if change.failures:
            text = "\n".join(_describe(attempt, failure) for attempt, failure in change.failures)
            write_to(f"{self._folder}/error.txt", text.encode(errors="backslashreplace"))
            attempt, failure = change.failures[-1]
            if self._wants_pickle("error.pkl", attempt.driver < len(self._run.state.drivers) - 1):
                pickled = pickle.dumps(error_of(self._run, failure))
                if self._run.objects.secrets.occur_in(pickled):  # Then without the original exception.
                    pickled = pickle.dumps(error_of(self._run, replace(failure, facts={})))
                write_to(f"{self._folder}/error.pkl", pickled)

    def _wants_pickle(self, name: str, inherited: bool) -> bool:
        """A restore leaves pickles alone, because making one may need another to be unpickled."""
        return not (inherited and has_contents(f"{self._folder}/{name}"))

    def _write_rows(self, change: Change) -> None:
        state, job, rows = self._run.state, self.job, change.rows
        results = [result_of(state, job, row) for row in rows]
        for table in (self._json, self._csv):
            if table is not None and (change.first or not change.rows_stand):
                table.reset(results)
            elif table is not None and results:
                table.append(results)
        if self._events is None:
            return
        points = [
            (row.report.t, row.report.iteration, result) for row, result in zip(rows, results, strict=True)
        ]
        if change.first:
            self._events.reset(points, change.finished_with)
        else:
            # A TensorBoard that is watching can't follow a rewrite, so redone steps are added again.
            if not change.rows_stand and self._plotted is not None:
                points = points[_first_unplotted(rows, self._plotted) :]
            self._events.append(points, change.finished_with)
        self._plotted = rows[-1] if rows else self._plotted


def write_params_pickle(run: History, folder: str, config: Values) -> None:
    plain = all(type(value) in SCALARS and type(key) is str for key, value in config.items())
    pickled = pickle.dumps(config) if plain else try_pickle(run.objects.revive_shown(config))
    if pickled is not None and not run.objects.secrets.occur_in(pickled):
        write_to(os.path.join(folder, "params.pkl"), pickled)


def _first_unplotted(rows: list[Row], plotted: Row) -> int:
    """Rows are in the order of their attempts. The plotted one itself may have become `done` since."""
    newer = (i for i, row in enumerate(rows) if row is plotted or row.attempt.number > plotted.attempt.number)
    return next(newer, len(rows))


def _failures_of(job: Job) -> list[tuple[Attempt, Failure]]:
    final = final_failure(job) if job.live is None else None
    earlier = job.attempts[:-1] if final else job.attempts
    failures = [(a, a.failure) for a in earlier if a.failure and a.failure.cause not in _NOT_THE_JOBS_FAULT]
    return [*failures, (job.attempts[-1], final)] if final else failures


def _describe(attempt: Attempt, failure: Failure) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.ended_at))
    rank = f", rank {failure.rank}" if len(attempt.workers) > 1 else ""
    return f"Attempt {attempt.number} failed at {when}{rank}\n{failure.full_text()}\n"

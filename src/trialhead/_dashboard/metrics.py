"""Which metrics a run has, and the latest value of each in each job. A loop may report them in turns."""

from __future__ import annotations

from collections.abc import Iterable

from trialhead._core.rows import FILLED_IN_KEYS, RowCursor
from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._model.lazy import collector_paused
from trialhead._model.values import Values, flatten

MAX_NAMES = 500
ROWS_AT_ONCE = 4000


class Metrics:
    """It reads each row once. A large run's are read a part at a time, so its first page needn't wait."""

    def __init__(self, run: History) -> None:
        self._run = run
        self.names: dict[str, None] = {}  # The numeric ones, in the order in which they were found.
        self.with_episodes: dict[str, None] = {}  # Ids of the jobs that report sample episodes.
        self._read: dict[int, tuple[RowCursor, Values]] = {}
        self._jobs_read = 0
        self._known_shapes: set[tuple[object, ...]] = set()

    @collector_paused()
    def read_some(self, rows: float = ROWS_AT_ONCE) -> None:
        while rows > 0 and self._jobs_read < self._run.state.jobs_made:
            job = self._run.job_at(self._jobs_read)
            self.latest(job)
            self._jobs_read, rows = self._jobs_read + 1, rows - job.row_count

    def update(self, changed: Iterable[Job]) -> None:
        for job in changed:
            if job.index < self._jobs_read:
                self.latest(job)

    def latest(self, job: Job) -> Values:
        cursor, latest = self._read.setdefault(job.index, (RowCursor(), {}))
        stands, rows = cursor.advance(self._run.rows(job))
        if not stands:
            latest.clear()
        for row in rows:
            latest |= self._flat(row.report.metrics)
            for metrics in row.report.other_ranks:
                self._flat(metrics)
        if episodes_in(latest):
            self.with_episodes[job.id] = None
            del latest["samples"]  # They have a view of their own.
        if self._run.kind == "tune":
            for key in FILLED_IN_KEYS.intersection(latest):
                del latest[key]
        return latest

    def _flat(self, metrics: Values) -> Values:
        """Learns their names on the way."""
        shape = (*metrics, *map(type, metrics.values()))  # A metric may begin as text, such as "n/a".
        if shape in self._known_shapes:
            return metrics
        flat = flatten(metrics, self._run.spec.delimiter)
        if len(self.names) < MAX_NAMES:
            for key, value in flat.items():
                is_ours = self._run.kind == "tune" and key in FILLED_IN_KEYS
                if key and isinstance(key, str) and isinstance(value, (int, float)) and not is_ours:
                    self.names[key] = None
            if dict not in shape:
                self._known_shapes.add(shape)
        return flat


def episodes_in(metrics: Values) -> list[Values]:
    """The sample episodes that an RL trainer adds to each report."""
    samples = metrics.get("samples")
    if not isinstance(samples, list):
        return []
    return [it for it in samples if isinstance(it, dict) and "prompt" in it and "completion" in it]

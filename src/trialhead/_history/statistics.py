"""Running statistics of a job's numeric results."""

from __future__ import annotations

from collections import deque

from trialhead._core.rows import RowCursor, result_of
from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._model.values import flatten

_NOT_MEASURED = ("config", "pid", "timestamp")


class _Series:
    def __init__(self, first: float) -> None:
        self.low = self.high = first
        self.total, self.count = 0.0, 0
        self.recent: deque[float] = deque(maxlen=10)

    def add(self, value: float) -> None:
        if value < self.low or self.low != self.low:
            self.low = value
        if value > self.high or self.high != self.high:
            self.high = value
        self.total, self.count = self.total + value, self.count + 1
        self.recent.append(value)

    def summary(self) -> dict[str, float]:
        ten = list(self.recent)
        return {
            "max": self.high,
            "min": self.low,
            "avg": self.total / self.count,
            "last": ten[-1],
            "last-5-avg": sum(ten[-5:]) / len(ten[-5:]),
            "last-10-avg": sum(ten) / len(ten),
        }


class MetricStatistics:
    """Reads each row once, so that a scheduler may ask at every report."""

    def __init__(self) -> None:
        self._cursor = RowCursor()
        self._series: dict[str, _Series] = {}

    def of(self, run: History, job: Job) -> dict[str, dict[str, float]]:
        stands, rows = self._cursor.advance(run.rows(job))
        if not stands:
            self._series.clear()
        for row in rows:
            result = {k: v for k, v in result_of(run.state, job, row).items() if k not in _NOT_MEASURED}
            for key, value in flatten(result, run.spec.delimiter).items():
                if isinstance(value, (int, float)):
                    if key not in self._series:
                        self._series[key] = _Series(value)
                    self._series[key].add(value)
        return {key: series.summary() for key, series in self._series.items()}

"""The best jobs of a run that keeps changing, at a cost that does not grow with the run."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from trialhead._core.rows import RowCursor
from trialhead._core.score import FINITE, Standing, config_key, score, standings_of
from trialhead._core.state import Job, RunState


class _Entry:
    """Makes `heapq` give the best first."""

    __slots__ = ("standing",)

    def __init__(self, standing: Standing) -> None:
        self.standing = standing

    def __lt__(self, other: _Entry) -> bool:
        return self.standing > other.standing


class Leaderboard:
    """Ranks as `get_best_result` does. Update a job when it reports, and when its status changes."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._cursors: dict[str, RowCursor] = {}
        self._keys: dict[str, str] = {}
        self._scores: dict[str, dict[str, float | None]] = {}  # By config, then by job.
        self._current: dict[str, Standing] = {}  # Of the jobs with a finite score.
        self._heap: list[_Entry] = []  # Also holds entries that have since been replaced.
        self.update(state.jobs.values())

    def update(self, changed: Iterable[Job]) -> None:
        state, objective = self._state, self._state.spec.objective
        if objective is None:
            return
        touched = {}
        for job in changed:
            known = self._cursors.pop(job.id, None)
            stands, rows = (cursor := known or RowCursor()).advance(job)
            if not job.ended:
                self._cursors[job.id] = cursor
            key = self._keys[job.id] = self._keys.get(job.id) or config_key(state, job)
            scores = touched[key] = self._scores.setdefault(key, {})
            if (latest := score(state, job, objective, rows=rows)) is not None or not (known and stands):
                scores[job.id] = latest
        for scores in touched.values():
            for standing in standings_of(state, ((state.jobs[it], value) for it, value in scores.items())):
                if standing.kind != FINITE:
                    self._current.pop(standing.job, None)
                elif standing != self._current.get(standing.job):
                    self._current[standing.job] = standing
                    heapq.heappush(self._heap, _Entry(standing))
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = list(map(_Entry, self._current.values()))
            heapq.heapify(self._heap)

    def top(self, count: int) -> list[Job]:
        """Best first."""
        found: list[_Entry] = []
        while self._heap and len(found) < count:
            entry = heapq.heappop(self._heap)
            if self._current.get(entry.standing.job) is entry.standing:
                found.append(entry)
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [self._state.jobs[entry.standing.job] for entry in found]

    def best(self) -> Job | None:
        return next(iter(self.top(1)), None)

    def standing_of(self, job: Job) -> Standing | None:
        """None, unless its score is finite."""
        return self._current.get(job.id)

    def value_of(self, job: Job) -> float | None:
        """The job's latest value, if it is finite."""
        standing, objective = self._current.get(job.id), self._state.spec.objective
        return objective.signed(standing.score) if standing and objective else None

    def failed_but_better(self) -> Job | None:
        """The job that only its failure keeps from being the best. This looks at every job."""
        best = self.best()
        if best is None or best.status == "ERROR" or not self._state.counts.get("ERROR"):
            return None
        failed = max((it for it in self._current.values() if not it.did_not_fail), default=None)
        return self._state.jobs[failed.job] if failed and failed.mean > self._current[best.id].mean else None

"""The best jobs of a run that keeps changing, at a cost that does not grow with the run."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from trialhead._core.score import FINITE, Standing, config_key, ranked, score
from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._history.ranking import entries_of

if TYPE_CHECKING:
    from trialhead._core.pareto import Front

_KEPT = 64


def spread_of(front: Sequence[Job], count: int) -> list[Job]:
    """At most `count`, evenly spaced, with both ends."""
    if len(front) <= count:
        return list(front)
    return [front[at * (len(front) - 1) // max(count - 1, 1)] for at in range(count)]


class Leaderboard:
    """Ranks as `get_best_result` does. Update a job when it reports, and when its status changes.

    It keeps only the leaders. If too many of them fall back, it looks over the run's catalog again.
    """

    def __init__(self, run: History) -> None:
        self._run = run
        self._rebuild(_KEPT)
        self._front: Front | None = None  # Until it is first asked for.

    def _rebuild(self, size: int) -> None:
        self._size = size
        self._leaders: dict[str, Standing] = {}
        self._floor: Standing | None = None  # No job outside `_leaders` stands higher.
        self._repeats: dict[str, dict[int, None]] = {}  # The indexes of each config's jobs.
        confirmation = self._run.state.confirmation
        self._placings = confirmation and confirmation.placings
        if (objective := self._run.spec.objective) is None:
            return
        placed = set(map(self._run.catalog.index_of.get, self._placings or ()))
        jobs, sign = self._run.all_jobs, objective.signed(1)
        columns = zip(jobs.values("status"), jobs.values("value"), jobs.values("config_key"), strict=True)
        unrepeated = (
            (status != "ERROR", sign * value, -index)
            for index, (status, value, key) in enumerate(columns)
            if key is None and value is not None and math.isfinite(value) and index not in placed
        )
        best = (-earliness for _, _, earliness in heapq.nlargest(size + 1, unrepeated))
        self._rank([*best, *jobs.where("config_key").indexes, *(it for it in placed if it is not None)])

    def update(self, changed: Iterable[Job]) -> None:
        changed = list(changed)
        self._rank([job.index for job in changed if self._may_lead(job)])
        if self._front and not self._front.update(changed):
            self._front = None

    def front(self) -> list[Job]:
        """As `ResultGrid.pareto` has it. Empty unless the run has several objectives."""
        if not self._run.spec.objectives:
            return []
        if self._front is None:
            from trialhead._core.pareto import Front

            self._front = Front(self._run, self._run.all_jobs.where("row_count"))
        return self._front.jobs()

    def _may_lead(self, job: Job) -> bool:
        """In a long run most jobs can't, and this spares ranking them."""
        spec, floor = self._run.spec, self._floor
        if floor is None or spec.objective is None or job.id in self._leaders or config_key(spec, job):
            return True
        signed = score(self._run, job, spec.objective)
        is_plain = floor.did_not_fail and floor.is_settled and not floor.place
        return not is_plain or (signed is not None and signed >= floor.mean)

    def _rank(self, indexes: list[int]) -> None:
        for standing in self._standings(indexes):
            if standing.kind == FINITE:
                self._leaders[standing.job] = standing
            else:
                self._leaders.pop(standing.job, None)
        if len(self._leaders) > self._size:
            *kept, dropped = heapq.nlargest(self._size + 1, self._leaders.values())
            self._leaders = {standing.job: standing for standing in kept}
            self._floor = max(dropped, self._floor or dropped)

    def _standings(self, indexes: Iterable[int]) -> list[Standing]:
        """Of these jobs, and of the other repeats of their configs."""
        run, objective = self._run, self._run.spec.objective
        jobs = run.all_jobs.at(indexes)
        if objective is None:
            return []
        keys = jobs.values("config_key")
        for index, key in zip(jobs.indexes, keys, strict=True):
            if key is not None:
                self._repeats.setdefault(key, {})[index] = None
        with_repeats = set(jobs.indexes).union(*(self._repeats[key] for key in set(keys) - {None}))
        return ranked(run.spec, entries_of(run, jobs.at(sorted(with_repeats)), objective))

    def top(self, count: int) -> list[Job]:
        """Best first. Where only a front ranks them, a spread of that."""
        if self._run.spec.objective is None:
            return spread_of(self.front(), count)
        if (confirmation := self._run.state.confirmation) and confirmation.placings is not self._placings:
            self._rebuild(self._size)
        best = heapq.nlargest(count, self._leaders.values())
        if count and self._floor and (len(best) < count or best[-1] < self._floor):
            self._rebuild(max(self._size, count))
            best = heapq.nlargest(count, self._leaders.values())
        return [self._run.every_job[standing.job] for standing in best]

    def best(self) -> Job | None:
        return next(iter(self.top(1)), None) if self._run.spec.objective else None

    def standing_of(self, job: Job) -> Standing | None:
        """None, unless its score is finite."""
        return next(
            (it for it in self._standings([job.index]) if it.job == job.id and it.kind == FINITE), None
        )

    def value_of(self, job: Job) -> float | None:
        """The job's latest value, if it is finite."""
        value: float | None = self._run.all_jobs.at([job.index]).values("value")[0]
        return value if value is not None and math.isfinite(value) else None

    def failed_but_better(self) -> Job | None:
        """The job that only its failure keeps from being the best. This looks at every job that failed."""
        best = self.best()
        if best is None or best.status == "ERROR" or not self._run.state.counts.get("ERROR"):
            return None
        if self._leaders[best.id].place:  # A single score is not to be set against a confirmed mean.
            return None
        scored = self._run.searched().among("status", "ERROR").where("value", lambda value: value is not None)
        failed = next((it for it in self._standings(scored.indexes) if not it.did_not_fail), None)
        is_better = failed and failed.kind == FINITE and failed.mean > self._leaders[best.id].mean
        return self._run.every_job[failed.job] if failed and is_better else None

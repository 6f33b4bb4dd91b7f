"""What "best" means under several objectives: the trials that no other beats."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import ge
from typing import TypeVar

from trialhead._core.score import score
from trialhead._core.state import Job, Records
from trialhead._model.specs import Objective

Scores = tuple[float, ...]  # One for each objective, signed so that higher is better.
_K = TypeVar("_K")


def beats(one: Scores, other: Scores) -> bool:
    """Whether it is as good in every objective, and better in some."""
    return one != other and all(map(ge, one, other))


def unbeaten(points: Mapping[_K, Scores]) -> list[_K]:
    """From the best by the first objective. Equal points are all there, in their given order."""
    front: dict[_K, Scores] = {}
    for key, point in sorted(points.items(), key=lambda it: it[1], reverse=True):
        for rival in reversed(front.values()):
            if beats(rival, point):
                break
            if len(point) == 2:  # The latest is the best by the second, so no other can beat this one.
                front[key] = point
                break
        else:
            front[key] = point
    return list(front)


def scores_of(run: Records, job: Job, objectives: Sequence[Objective]) -> Scores | None:
    """Its latest number for each. None unless all are finite."""
    scores = (score(run, job, objective) for objective in objectives)
    finite = tuple(it for it in scores if it is not None and math.isfinite(it))
    return finite if len(finite) == len(objectives) else None


class Front:
    """The front of a run that keeps changing. It forgets a finished job that another such beats."""

    def __init__(self, run: Records, jobs: Iterable[Job], objectives: Sequence[Objective] = ()) -> None:
        self._run, self._objectives = run, objectives or run.state.spec.objectives
        self._sound: dict[str, Scores] = {}
        self._failed: dict[str, Scores] = {}
        self._finished: set[str] = set()  # Of the sound ones.
        self._indexes: dict[str, int] = {}
        self.update(jobs)

    def update(self, changed: Iterable[Job]) -> bool:
        """False if a finished one goes on again. Those that it beat may then be back, so make a new front."""
        for job in changed:
            scores, before = scores_of(self._run, job, self._objectives), self._sound.pop(job.id, None)
            self._failed.pop(job.id, None)
            if job.id in self._finished and (job.status, scores) != ("TERMINATED", before):
                return False
            if scores is not None:
                (self._failed if job.status == "ERROR" else self._sound)[job.id] = scores
                self._indexes[job.id] = job.index
                if job.status == "TERMINATED":
                    self._finished.add(job.id)
        return True

    def jobs(self) -> list[Job]:
        """From the best by the first objective. Failed ones count only if no other has finite scores."""
        settled = unbeaten({job: self._sound[job] for job in self._finished})
        for job in self._finished.difference(settled):
            del self._sound[job], self._indexes[job]
        self._finished = set(settled)
        points = self._sound or self._failed
        in_order = {job: points[job] for job in sorted(points, key=self._indexes.__getitem__)}
        return [self._run.every_job[job] for job in unbeaten(in_order)]


def times_beaten(run: Records, jobs: Iterable[Job], objectives: Sequence[Objective]) -> dict[str, float]:
    """By how many of the front each is beaten: 0 on the front, and infinite without finite scores."""
    scores = {job.id: scores_of(run, job, objectives) for job in jobs}
    finite = {job: it for job, it in scores.items() if it is not None}
    front = [finite[job] for job in unbeaten(finite)]
    return {job: sum(beats(best, it) for best in front) if it else math.inf for job, it in scores.items()}

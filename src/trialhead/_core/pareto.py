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


def front_of(run: Records, jobs: Iterable[Job], objectives: Sequence[Objective]) -> list[Job]:
    """From the best by the first objective. Failed ones count only if no other has finite scores."""
    sound: dict[str, Scores] = {}
    failed: dict[str, Scores] = {}
    for job in jobs:
        if (scores := scores_of(run, job, objectives)) is not None:
            (failed if job.status == "ERROR" else sound)[job.id] = scores
    return [run.every_job[job] for job in unbeaten(sound or failed)]


def times_beaten(run: Records, jobs: Iterable[Job], objectives: Sequence[Objective]) -> dict[str, float]:
    """By how many of the front each is beaten: 0 on the front, and infinite without finite scores."""
    scores = {job.id: scores_of(run, job, objectives) for job in jobs}
    finite = {job: it for job, it in scores.items() if it is not None}
    front = [finite[job] for job in unbeaten(finite)]
    return {job: sum(beats(best, it) for best in front) if it else math.inf for job, it in scores.items()}

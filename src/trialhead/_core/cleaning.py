"""Which checkpoints of a whole run may go to free space, and in what order.

`max_total_bytes` and `trialhead clean` both decide here.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from trialhead._core.retention import Deletion, is_needed, orders_of, outside_the_best, standing_in_words
from trialhead._core.rows import checkpoint_result
from trialhead._core.score import FINITE, rank_of
from trialhead._core.state import Job, Records, RunState, StoredCheckpoint
from trialhead._model.metric_names import usual_mode
from trialhead._model.specs import Objective, Reason
from trialhead._model.units import count_of, format_bytes
from trialhead._model.values import Values, flatten, lookup


class Rule(NamedTuple):
    """What `trialhead clean` was asked for. With neither limit, each trial keeps its latest and its best."""

    keep_best_trials: int | None = None
    max_bytes: int | None = None
    by: str = ""  # Who asked.
    lost: Collection[int] = ()  # Storage no longer has them whole, so none may go in their favour.


class Holdings:
    """A run's present checkpoints, sorted by how much each is needed.

    A user's own code may be writing into a folder that it registered earlier. So those of a running job stay,
    unless it is `reporting`, and waits for the removals.
    """

    def __init__(
        self, run: Records, present: Iterable[int], keep_trials: int = 1, reporting: str | None = None
    ) -> None:
        self._run, state = run, run.state
        self.present = [it for it in map(run.every_checkpoint.__getitem__, present) if not it.is_rays]
        self.size = size_of(self.present)
        by_job: dict[str, list[StoredCheckpoint]] = {}
        for checkpoint in sorted(self.present, key=lambda it: (it.committed_at, it.id)):
            by_job.setdefault(checkpoint.job, []).append(checkpoint)
        jobs = {job: run.every_job[job] for job in by_job}
        finished = {job.id: job for job in jobs.values() if _is_finished(state, job)}
        losers = outside_the_best(run, finished, keep_trials)[::-1]

        results = {it.id: checkpoint_result(state, jobs[it.job], it) for it in self.present}
        self.best: list[StoredCheckpoint] = []  # Of the whole run, by each order.
        peaks: set[int] = set()  # The best of each job, by each order.
        for by in _orders(state, self.present):
            ranks = {
                number: rank_of(lookup(result, by.metric, state.spec.delimiter), by)
                for number, result in results.items()
            }
            tops = [max(reversed(own), key=lambda it: ranks[it.id]) for own in by_job.values()]
            tops = sorted((it for it in tops if ranks[it.id][0] == FINITE), key=lambda it: ranks[it.id])
            peaks.update(it.id for it in tops)
            self.best += tops[::-1][:keep_trials]

        in_use = {*_sources(run), *(it.id for it in self.present if is_needed(it))}
        writing = state.live.keys() - {reporting}
        in_use.update(it.id for it in self.present if it.by_user and it.job in writing)
        finals = {number for own in by_job.values() for number in _finals(state, own)} | peaks
        self.for_resume = [
            it for it in self.present if it.id in in_use or (it.id in finals and it.job not in finished)
        ]
        spared = in_use | {it.id for it in self.best}
        self.earlier = [it for it in self.present if it.id not in finals and it.id not in spared]
        self.of_losers = [  # The worst trial's first.
            it for job in losers for it in by_job[job.id] if it.id in finals and it.id not in spared
        ]

    def down_to(self, size: float) -> list[StoredCheckpoint]:
        """The least needed ones that must go for the rest to fit, or all that may go."""
        left, going = self.size, []
        for checkpoint in (*self.earlier, *self.of_losers):
            if left > size and checkpoint.size:
                left -= checkpoint.size
                going.append(checkpoint)
        return going

    def with_reasons(self, going: Iterable[StoredCheckpoint], rule: Reason) -> list[Deletion]:
        earlier, run = {it.id for it in self.earlier}, self._run
        whose = "the run's" if run.state.kind == "train" else "its trial's"

        def reason(checkpoint: StoredCheckpoint) -> Reason:
            because = f"it was neither {whose} latest nor its best"
            if checkpoint.id not in earlier:
                standing = standing_in_words(run, run.every_job[checkpoint.job])
                because = f"its trial ended with {standing}, and is not among the best"
            return Reason(rule.kind, f"{rule.message}: {because}", {**rule.facts, "because": because})

        return [(checkpoint, reason(checkpoint)) for checkpoint in going]

    def why_over(self, limit: str, going: Collection[StoredCheckpoint]) -> str:
        """For when all that may go is not enough."""
        left, spec = self.size - size_of(going), self._run.state.spec
        for_resume, state = size_of(self.for_resume), self._run.state
        if state.kind == "train":
            parts = ["the latest, the best and any in use"]
        else:
            is_ranked = spec.objective or spec.objectives
            others = "the best" if is_ranked else "each finished trial, since no metric and mode rank them"
            parts = [f"{format_bytes(left - for_resume)} for {others}"] * (left > for_resume)
            parts += [f"{format_bytes(for_resume)} for trials that may yet go on"] * bool(for_resume)
        count = count_of(len(self.present) - len(going), "checkpoint")
        return f"{limit} can't be met. {format_bytes(left)} must stay, in {count}: {', and '.join(parts)}."


class Cleaning(NamedTuple):
    holdings: Holdings
    deletions: list[Deletion]
    shortfall: str | None  # Why `max_bytes` can't be met.

    @property
    def size(self) -> int:
        return size_of(checkpoint for checkpoint, _ in self.deletions)


def plan_cleaning(run: Records, present: Iterable[int], rule: Rule) -> Cleaning:
    """`max_bytes` takes only what it must. `keep_best_trials` takes all that it may."""
    keep, limit, spec = rule.keep_best_trials, rule.max_bytes, run.state.spec
    if keep and run.state.kind == "train":
        raise ValueError("--keep-best-trials is for a sweep, and this is a training run. Leave it out.")
    if keep and not (spec.objective or spec.objectives):
        raise ValueError("--keep-best-trials ranks trials, and this sweep was given no metric and mode.")
    lost = set(rule.lost)
    holdings = Holdings(run, (number for number in present if number not in lost), keep or 1)
    going = holdings.earlier + holdings.of_losers * bool(keep)
    if limit is not None:
        going = holdings.down_to(limit)
    options = f" --keep-best-trials {keep}" * bool(keep) + f" --max-bytes {limit}" * (limit is not None)
    facts: Values = {"by": rule.by, "keep_best_trials": keep, "max_bytes": limit}
    reason = Reason("clean", f"{rule.by} ran `trialhead clean{options}`", facts)
    shortfall = None
    if limit is not None and holdings.size - size_of(going) > limit:
        shortfall = holdings.why_over(f"The limit of {format_bytes(limit)}", going)
    return Cleaning(holdings, holdings.with_reasons(going, reason), shortfall)


def size_of(checkpoints: Iterable[StoredCheckpoint]) -> int:
    return sum(checkpoint.size for checkpoint in checkpoints)


def _is_finished(state: RunState, job: Job) -> bool:
    """A failed trial may be restored, and a trainer goes on whenever it is fitted again."""
    return state.kind == "tune" and job.status == "TERMINATED" and not (job.live or job.awaits_save)


def _orders(state: RunState, present: list[StoredCheckpoint]) -> list[Objective]:
    """Where the run names no metric, any whose name tells which way is better may be the one that counts."""
    spec = state.spec
    named = [*orders_of(state), *spec.retention.spared, *filter(None, [spec.objective]), *spec.objectives]
    if spec.metric:
        named += [Objective(spec.metric, "min"), Objective(spec.metric, "max")]
    if named:
        return list(dict.fromkeys(named))
    keys = dict.fromkeys(str(key) for it in present for key in flatten(it.metrics(), spec.delimiter))
    return [Objective(key, mode) for key in keys if (mode := usual_mode(key))]


def _finals(state: RunState, own: list[StoredCheckpoint]) -> Iterator[int]:
    """A job's latest, its latest that has files, and its last from before a metric went to NaN."""
    yield own[-1].id
    yield from [it.id for it in own if it.files][-1:]
    for key, value in flatten(own[-1].metrics(), state.spec.delimiter).items():
        if isinstance(value, float) and not math.isfinite(value):
            values = ((it.id, flatten(it.metrics(), state.spec.delimiter).get(key)) for it in own)
            yield from [n for n, it in values if isinstance(it, (int, float)) and math.isfinite(it)][-1:]


def _sources(run: Records) -> Iterator[int | None]:
    """What a running job may still be loading, and what a clone that waits will start from."""
    for job in run.state.live.values():
        assert job.live
        latest = run.every_checkpoint[job.checkpoints[-1]] if job.checkpoints else None
        if not (latest and latest.row and latest.row.attempt.number == job.live.number):
            yield job.live.resume_from
    for name, saved in run.state.plugins.items():
        if name.startswith("clone/") and saved:
            yield run.every_job[saved["donor"]].resume_from

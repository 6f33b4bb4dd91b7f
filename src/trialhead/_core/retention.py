"""Which checkpoints may go, and the reason that the ledger will give for each."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from trialhead._core.rows import checkpoint_result, recent_numbers
from trialhead._core.score import FINITE, config_key, rank_of, ranked, score
from trialhead._core.state import Job, RunState, StoredCheckpoint
from trialhead._model.specs import Objective, Reason
from trialhead._model.values import flatten, lookup

Deletion = tuple[StoredCheckpoint, Reason]


def is_pinned(state: RunState, checkpoint: StoredCheckpoint) -> bool:
    """The latest, one that a job will resume from, or one that awaits validation."""
    job = state.jobs[checkpoint.job]
    return checkpoint.id in (job.checkpoints[-1], job.resume_from) or _is_needed(checkpoint)


def _is_needed(checkpoint: StoredCheckpoint) -> bool:
    return checkpoint.borrowers > 0 or checkpoint.validation == "pending"


def beyond_num_to_keep(state: RunState, job: Job) -> list[Deletion]:
    keep, by = state.spec.retention.num_to_keep, state.spec.retention.score
    if keep is None or len(job.checkpoints) <= keep:
        return []
    # One that awaits validation has no score yet, so it takes no place from one that has.
    oldest_first = [c for c in _present(state, job) if c.validation != "pending"]
    worst_first = sorted(oldest_first, key=lambda c: _rank(state, c, by)) if by else oldest_first
    surplus = [c for c in worst_first[:-keep] if not is_pinned(state, c)]
    if not surplus:
        return []
    spared = [_stand_by(state, job), *_last_finite(state, job, oldest_first)]
    others, objective = _orders(state)[1:], state.spec.objective
    if objective and not (by and by.metric == objective.metric):
        others.append(objective)  # `best_checkpoint` goes by it.
    spared += [_best_of(state, oldest_first, other) for other in others]
    spared_ids = {c.id for c in spared if c}
    return [(c, _retention_reason(state, keep, c)) for c in surplus if c.id not in spared_ids]


def _present(state: RunState, job: Job) -> list[StoredCheckpoint]:
    return [state.checkpoints[number] for number in job.checkpoints]


def _stand_by(state: RunState, job: Job) -> StoredCheckpoint | None:
    """A folder that the user registered with nothing in it is no reason to delete the last real one."""
    newest_first = map(state.checkpoints.__getitem__, reversed(job.checkpoints))
    return next((c for c in newest_first if c.files or not c.by_user), None)


def _last_finite(
    state: RunState, job: Job, oldest_first: Sequence[StoredCheckpoint]
) -> list[StoredCheckpoint]:
    """For each metric that has gone to NaN or infinity, the last checkpoint from before it did."""
    last: dict[Any, StoredCheckpoint] = {}
    is_finite: dict[Any, bool] = {}
    for checkpoint in oldest_first:
        numbers = recent_numbers(state, job.rows, checkpoint.rows)
        for key, value in (numbers | flatten(checkpoint.metrics(), state.spec.delimiter)).items():
            if isinstance(value, (int, float)):
                is_finite[key] = math.isfinite(value)
                if is_finite[key]:
                    last[key] = checkpoint
    return [checkpoint for key, checkpoint in last.items() if not is_finite[key]]


def _orders(state: RunState) -> list[Objective]:
    """What checkpoints are scored by: both ways, where the order is only a guess."""
    by = state.spec.retention.score
    if by is None:
        return []
    other_way = Objective(by.metric, "min" if by.mode == "max" else "max")
    return [by, other_way] if state.spec.retention.order_guessed else [by]


def _value(state: RunState, checkpoint: StoredCheckpoint, by: Objective) -> float | None:
    value = lookup(checkpoint_result(state, checkpoint), by.metric, state.spec.delimiter)
    return value if isinstance(value, (int, float)) else None


def _rank(state: RunState, checkpoint: StoredCheckpoint, by: Objective) -> tuple[int, float]:
    return rank_of(_value(state, checkpoint, by), by)


def _best_of(
    state: RunState, oldest_first: Sequence[StoredCheckpoint], by: Objective
) -> StoredCheckpoint | None:
    best = max(reversed(oldest_first), key=lambda c: _rank(state, c, by), default=None)
    return best if best and _rank(state, best, by)[0] == FINITE else None


def _retention_reason(state: RunState, keep: int, checkpoint: StoredCheckpoint) -> Reason:
    facts: dict[str, object] = {"num_to_keep": keep}
    if (by := state.spec.retention.score) is None:
        return Reason("num_to_keep", f"num_to_keep={keep}: it is not among the {keep} newest", facts)
    value = _value(state, checkpoint, by)
    facts |= {"metric": by.metric, "mode": by.mode, "score": value}
    scored = f"it has no {by.metric} and" if value is None else f"its {by.metric} of {value:g}"
    best = ("highest" if by.mode == "max" else "lowest") + " that are finite" * math.isinf(value or 0)
    return Reason("num_to_keep", f"num_to_keep={keep}: {scored} is not among the {keep} {best}", facts)


def beyond_best_trials(state: RunState, finished: Iterable[Job]) -> list[Deletion]:
    """The run-wide cap, over the finished jobs that still have checkpoints.

    The best trials keep theirs. A trial may have peaked before its end, so with a checkpoint score, as many
    trials as that also keep the checkpoint that scores best.
    """
    keep, objective = state.spec.retention.keep_best_trials, state.spec.objective
    holders = {job.id: job for job in finished if job.status == "TERMINATED"}
    if keep is None or objective is None or len(holders) <= keep:
        return []
    losers = _outside_the_best(state, holders, objective, keep)
    spared: set[int] = set()
    for by in _orders(state):
        peaks = filter(None, (_best_of(state, _present(state, job), by) for job in holders.values()))
        best_first = sorted(peaks, key=lambda c: (_rank(state, c, by), -holders[c.job].index), reverse=True)
        spared.update(c.id for c in best_first[:keep])
    deletions = []
    for job in losers:
        signed = score(state, job, objective)
        value = None if signed is None else objective.signed(signed)
        scored = f"no {objective.metric}" if value is None else f"{objective.metric} {value:g}"
        by_mean = " by the mean of each config's repeats" * (state.spec.repeat > 1)
        reason = Reason(
            "keep_best_trials",
            f"keep_best_trials={keep}: its trial ended with {scored}, outside the best {keep}{by_mean}",
            {"keep_best_trials": keep, "metric": objective.metric, "mode": objective.mode, "score": value},
        )
        deletions += [(c, reason) for c in _present(state, job) if c.id not in spared and not _is_needed(c)]
    return deletions


def _outside_the_best(state: RunState, holders: dict[str, Job], objective: Objective, keep: int) -> list[Job]:
    repeated = any(config_key(state, job) != job.id for job in holders.values())
    # Until the last trial has ended, any config's mean may change. So a repeat only loses to its own kind.
    is_open = repeated and not _is_over(state)
    among = state.jobs.values() if repeated and not is_open else holders.values()
    rivals: dict[str, list[Job]] = {}
    for standing in ranked(state, among, objective):
        if job := holders.get(standing.job):
            rivals.setdefault(config_key(state, job) if is_open else "", []).append(job)
    return [job for best_first in rivals.values() for job in best_first[keep:]]


def _is_over(state: RunState) -> bool:
    planned = state.spec.planned_jobs
    no_more = state.search_ended is not None or (planned is not None and len(state.jobs) >= planned)
    return no_more and not (state.pending or state.paused or state.live)


def overlaps(path: str, other: str) -> bool:
    """Whether removing one folder would touch the other."""
    return path == other or path.startswith(other + "/") or other.startswith(path + "/")

"""Quick looks at a run that rule out a problem, so that a driver need not import the rule that finds it."""

from __future__ import annotations

import math
from collections.abc import Callable

from trialhead._core.rows import recent_numbers
from trialhead._core.state import RunState
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.trials import thinned

Sign = Callable[[RunState, Facts, float], bool]


def never(state: RunState, facts: Facts, now: float) -> bool:
    return False


def mishap(state: RunState, facts: Facts, now: float) -> bool:
    if facts.outcome in ("failed", "interrupted") or facts.lost or facts.unreadable or state.notes:
        return True
    if any(checkpoint.state in ("missing", "damaged") for checkpoint in state.checkpoints.values()):
        return True
    return any(attempt.failure for job in state.jobs.values() for attempt in job.attempts)


def standstill(state: RunState, facts: Facts, now: float) -> bool:
    return bool(state.pending and not state.live) or facts.outcome == "failed"


def objective(state: RunState, facts: Facts, now: float) -> bool:
    """Or, with nothing to rank by, a number that is not finite."""
    if state.kind == "tune" and state.spec.objective is not None:
        return True
    latest = (recent_numbers(state, job.rows, len(job.rows)) for job in thinned(list(state.jobs.values())))
    return any(not math.isfinite(value) for numbers in latest for value in numbers.values())


def early_stops(state: RunState, facts: Facts, now: float) -> bool:
    return any(job.ended and job.reason and job.reason.kind != "finished" for job in state.jobs.values())


def stop_rules(state: RunState, facts: Facts, now: float) -> bool:
    stopped = (job.reason and job.reason.kind in ("stop", "stopper") for job in state.jobs.values())
    return bool(state.notes) or any(stopped)


def guided_search(state: RunState, facts: Facts, now: float) -> bool:
    return "warmup" in state.plugins


def memory_samples(state: RunState, facts: Facts, now: float) -> bool:
    return any(len(job.memory) > 1 for job in state.jobs.values())


def rewards(state: RunState, facts: Facts, now: float) -> bool:
    return any(job.rows and "reward" in job.rows[-1].report.metrics for job in state.jobs.values())


def trials(count: int) -> Sign:
    return lambda state, facts, now: len(state.jobs) >= count


def seconds(count: float) -> Sign:
    return lambda state, facts, now: state.elapsed_s(now if facts.outcome == "running" else None) >= count

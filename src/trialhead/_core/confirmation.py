"""What the leaders' runs under fresh seeds show: the winner, the intervals, and who can't be told apart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from trialhead._model.specs import ConfirmedLeader, Objective

RISK = 0.05  # That any of the intervals misses, and that any difference is claimed where there is none.
MIN_SEEDS = 2
MAX_WIDENING = 10  # So that one leader which blows up does not make the others' intervals useless.


class Outcome(NamedTuple):
    """How one leader's run under one seed ended."""

    job: str
    value: float | None  # None if it failed, was stopped by itself, or has no finite score.
    has_checkpoint: bool = False
    is_cut_off: bool = False  # By the end of the whole sweep, which says nothing about its config.


def judge(outcomes: dict[str, Sequence[Outcome]], objective: Objective) -> tuple[ConfirmedLeader, ...]:
    """Best first. Takes each leader's outcomes in the order of the seeds. Empty if too few seeds ran."""
    whole = [not any(it.is_cut_off for it in seed) for seed in zip(*outcomes.values(), strict=True)]
    if sum(whole) < MIN_SEEDS:
        return ()
    count = len(outcomes)
    leaders = [_measure(trial, [*compress(runs, whole)]) for trial, runs in outcomes.items()]
    # The winner is picked for its mean, so its interval is honest only if all hold at once (Bonferroni).
    leaders = [*_with_intervals(leaders, RISK / (2 * count))]
    # A mean over the runs that survived would flatter a config that often fails.
    leaders.sort(key=lambda it: (it.failed, -objective.signed(it.mean or 0.0)))
    winner, *others = leaders
    risk = RISK / max(1, count * (count - 1))  # Any of them might have come out ahead of any other.
    return (winner, *(replace(it, tied=_is_tied(winner, it, objective, risk)) for it in others))


def _measure(trial: str, runs: list[Outcome]) -> ConfirmedLeader:
    leader = ConfirmedLeader(trial, tuple(it.value for it in runs))
    scored = [(it, it.value) for it in runs if it.value is not None]
    if not scored:
        return leader
    mean = _mean([value for _, value in scored])
    typical, _ = min(scored, key=lambda it: (not it[0].has_checkpoint, abs(it[1] - mean)))
    return replace(leader, result=typical.job, mean=mean)


def _with_intervals(leaders: list[ConfirmedLeader], risk: float) -> Iterator[ConfirmedLeader]:
    """Student's, by its own spread or by that of all the leaders together, whichever is wider.

    Where a run goes badly now and then, the winner is the one that was spared, and its own spread too small.
    """
    samples = [[value for value in it.values if value is not None] for it in leaders]
    spreads = [_spread(values) if len(values) > 1 else 0.0 for values in samples]
    each = [spread for spread, values in zip(spreads, samples, strict=True) for _ in values[1:]]
    pooled = math.hypot(*each) / math.sqrt(len(each) or 1)
    for leader, own in zip(leaders, spreads, strict=True):
        if leader.mean is None or not own:  # Equal values give no measure of noise.
            yield leader
            continue
        shared = _quantile(len(each), risk) * min(pooled, MAX_WIDENING * own)
        margin = max(_quantile(leader.n - 1, risk) * own, shared) / math.sqrt(leader.n)
        yield replace(leader, low=leader.mean - margin, high=leader.mean + margin)


def _is_tied(winner: ConfirmedLeader, other: ConfirmedLeader, objective: Objective, risk: float) -> bool:
    """By a t-test of their differences, seed by seed."""
    pairs = zip(winner.values, other.values, strict=True)
    leads = [objective.signed(a - b) for a, b in pairs if a is not None and b is not None]
    if len(leads) < MIN_SEEDS:
        return other.failed == winner.failed and other.mean is not None
    return _mean(leads) <= _quantile(len(leads) - 1, risk) * _spread(leads) / math.sqrt(len(leads))


def _mean(values: Sequence[float]) -> float:
    """Exact for equal values. Like `_spread`, it takes a diverged run's 1e300, where `statistics` raises."""
    return values[0] if len(set(values)) == 1 else sum(value / len(values) for value in values)


def _spread(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _quantile(freedom: int, risk: float) -> float:
    """Student's t is greater than this with that probability."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - risk))

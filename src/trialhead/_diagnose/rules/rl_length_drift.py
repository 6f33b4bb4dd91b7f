"""Replies have become far longer, or far shorter, than they were."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-length-drift"
MIN_STEPS = 10
FACTOR = 2
LEAST_TOKENS = 16


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    start, now = curves.at_first("reply_tokens"), curves.recent("reply_tokens")
    if curves.steps < MIN_STEPS or not start or not now:
        return None
    if max(start, now) < FACTOR * min(start, now) or abs(now - start) < LEAST_TOKENS:
        return None
    pays = curves.is_learning() or curves.rise_since(0) is not None
    if now > start:
        fix = "penalise length with a reward of its own, or with rl.DAPO"
    else:
        fix = "make sure that an empty or unfinished answer earns less than a real attempt"
    return Finding(
        CODE,
        "info" if pays else "warning",
        f"Replies have become {max(start, now) / min(start, now):.1f} times "
        f"{'longer' if now > start else 'shorter'}, {'as the reward rose' if pays else 'and earn no more'}.",
        (
            f"An episode had {start:.0f} sampled tokens at first, and {now:.0f} over {curves.span}.",
            curves.rewards(),
        ),
        f"Read some recent episodes, in runs.open(...).episodes. If they are no better for it, {fix}.",
        facts={"first_reply_tokens": start, "reply_tokens": now},
    )

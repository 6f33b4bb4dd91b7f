"""Learners stand idle while the rollout workers sample."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-waiting-for-rollouts"
WAITING_SHARE = 0.6
WORTH_A_WARNING_S = 0.5  # Of waiting in each step.


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    waiting, updating, syncing = (curves.recent(name) for name in ("rollout_wait_s", "update_s", "sync_s"))
    if not waiting or updating is None or syncing is None:
        return None
    share = waiting / (waiting + updating + syncing)
    if share < WAITING_SHARE:
        return None
    overlap = "" if curves.recent("staleness") else ", or let them sample during updates with max_staleness=1"
    return Finding(
        CODE,
        "warning" if waiting >= WORTH_A_WARNING_S else "info",
        f"The learners wait for rollouts {share:.0%} of the time.",
        (
            f"Over {curves.span}, a step waited {waiting:.2g} s for its episodes, updated for "
            f"{updating:.2g} s and sent weights for {syncing:.2g} s.",
        ),
        f"Add rollout workers{overlap}. If it is the reward or the environment that is slow, run more at "
        "once with rl.Sandbox(processes=...).",
        facts={"waiting_share": share, "rollout_wait_s": waiting},
    )

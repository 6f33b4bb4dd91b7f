"""The episodes of each group earn the same reward, so no advantage points anywhere."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-no-signal"
EQUAL_SHARE = 0.95


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    equal = curves.recent("equal_reward_groups")
    if equal is None or equal < EQUAL_SHARE:
        return None
    evidence = (f"In {equal:.0%} of the groups of {curves.span}, all rewards were equal.", curves.rewards())
    numbers = {"equal_reward_groups": equal}
    if curves.is_solved():
        summary = "The model now earns about the best reward on every prompt, so little is left to learn."
        return Finding(CODE, "info", summary, evidence, "Stop here, or add harder prompts.", facts=numbers)
    return Finding(
        CODE,
        "warning",
        f"{'Every' if equal == 1 else 'Nearly every'} group has equal rewards, so there is no signal to "
        "learn from.",
        evidence,
        "Read the sample episodes, and check that the reward tells a good reply from a bad one. If no reply "
        "is ever good, reward partial success, add easier prompts, or raise samples_per_prompt or "
        "temperature. If all are, add harder prompts.",
        facts=numbers,
    )

"""Replies run into the token limit before the model ends them."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-truncated"
TRUNCATED_SHARE = 0.5


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    truncated, length = curves.recent("truncated"), curves.recent("reply_tokens")
    if truncated is None or length is None or truncated <= TRUNCATED_SHARE:
        return None
    limit = curves.settings.get("max_new_tokens")
    # DAPO also trains on nothing when it finds no group with a signal.
    all_masked = curves.recent("trained_tokens") == 0 and curves.recent("equal_reward_groups") != 1
    if length <= (curves.recent("turns") or 1) and not all_masked:
        return None  # A reply of one token is meant to have no end.
    evidence = [
        f"{truncated:.0%} of the episodes of {curves.span} were cut off"
        + (f" by max_new_tokens={limit} or the model's context" if limit else "")
        + f", after {length:.3g} tokens on average.",
        curves.rewards(),
    ]
    if all_masked:
        evidence.append("No token was trained on, since mask_truncated leaves such replies out.")
    return Finding(
        CODE,
        "info" if curves.is_learning() and not all_masked else "warning",
        "Most replies are truncated, so the reward sees unfinished answers.",
        tuple(evidence),
        "Raise max_new_tokens, ask for shorter answers, or end them with stop=[...]. If replies are meant to "
        f"fill the limit, {'set mask_truncated=False' if all_masked else 'nothing is wrong'}.",
        facts={"truncated": truncated, "reply_tokens": length},
    )

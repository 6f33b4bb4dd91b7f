"""Many episodes end in a failure of their reward, tool or environment."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-many-failures"
FAILED_SHARE = 0.1


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    shares = {}
    for prefix in ("", "eval_"):
        failed, others = (curves.recent(f"{prefix}{name}") for name in ("failed_episodes", "episodes"))
        if failed and others is not None and (share := failed / (failed + others)) >= FAILED_SHARE:
            shares["evaluation" if prefix else "training"] = share
    if not shares:
        return None
    return Finding(
        CODE,
        "warning",
        f"{max(shares.values()):.0%} of the {max(shares, key=shares.__getitem__)} episodes fail, and so "
        "have no reward of their own.",
        tuple(
            f"{share:.0%} of the {kind} episodes of {curves.span} failed." for kind, share in shares.items()
        ),
        "See the causes under rl-episode-failed, or in the column `failure` of runs.open(...).episodes. If a "
        "malformed reply makes your code raise, catch that and return a low reward. If calls are slow, raise "
        "rl.Sandbox(timeout_s=...). If a service is at fault, retry it, or pass on_failure='skip'.",
        facts={f"{kind}_failed_share": share for kind, share in shares.items()},
    )

"""The sampler and the learner give the same tokens very different probabilities."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-sampler-gap"
LARGE_NATS = 0.1  # Rounding to bfloat16 accounts for a few hundredths.


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    gap = curves.recent("logprob_gap")
    if gap is None or gap < LARGE_NATS:
        return None
    evidence = [f"Over {curves.span}, their log-probabilities differed by {gap:.2g} nats a token."]
    if capped := curves.recent("importance_truncated"):
        evidence.append(f"For {capped:.1%} of the tokens, the weight that corrects for this reached its cap.")
    fix = (
        "Give the generator the same precision as the learner, with no quantisation. A generator of your own "
        "must use the newest weights, and return log-probabilities at the request's temperature."
    )
    if staleness := curves.recent("staleness"):
        evidence.append(f"The weights that sampled were {staleness:.2g} steps old, which adds to the gap.")
        fix = f"Lower max_staleness or the learning rate. If the gap stays: {fix[0].lower()}{fix[1:]}"
    return Finding(
        CODE,
        "warning",
        "The sampler and the learner disagree on the tokens' probabilities, so updates are biased and noisy.",
        tuple(evidence),
        fix,
        facts={"logprob_gap": gap},
    )

"""The model has stopped exploring before it has learnt the task."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-entropy-collapse"
LOW_NATS = 0.2
SHARE_LEFT = 0.1


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    # A rate that is far too high does its harm at once, so only the very first step shows the start.
    start, now = curves.at_first("entropy", steps=1), curves.recent("entropy")
    if start is None or now is None or now >= min(LOW_NATS, SHARE_LEFT * start) or curves.is_solved():
        return None
    rate = curves.settings.get("learning_rate")
    lower = f" (from {rate:g} to {rate / 5:g}, say)" if isinstance(rate, float) else ""
    return Finding(
        CODE,
        "warning",
        "Entropy has collapsed: the model gives nearly the same reply every time, and has stopped exploring.",
        (f"Entropy fell from {start:.3g} nats a token to {now:.2g} over {curves.span}.", curves.rewards()),
        f"Start a new run with a lower learning_rate{lower}, or a higher kl_coef or temperature. rl.DAPO's "
        "wider upper clip also helps.",
        facts={"first_entropy": start, "entropy": now},
    )

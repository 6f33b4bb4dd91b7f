"""The reward rises on the training prompts, while a held-out score falls."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.rl_curves import Curves, over_rl_jobs
from trialhead._history.history import History

CODE = "rl-held-out-falls"
MIN_EVALUATIONS = 3
STANDARD_ERRORS = 3
LEAST_FALL = 0.1  # Of the earlier score.

# Of a reward's or an environment's own metrics, only those whose names say that more is better.
_SHARE = re.compile(
    r"(?i)eval_(pass_at_\d+|(rewards/|env_|logged/)(.*[_/ -])?"
    r"(acc|accuracy|correct(ness)?|success|solved|exact)([_/ -].*)?)"
)


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    return over_rl_jobs(run, _examine)


def _examine(curves: Curves) -> Finding | None:
    evaluations = curves.evaluations()
    if len(evaluations) < MIN_EVALUATIONS or not (episodes := evaluations[-1].get("eval_episodes")):
        return None
    for name in (*filter(_SHARE.fullmatch, evaluations[-1]), "eval_reward"):
        scored = [each for each in evaluations if name in each]
        if len(scored) < MIN_EVALUATIONS:
            continue
        peak, latest = max(scored[:-2], key=lambda each: each[name]), scored[-2:]
        before, now = peak[name], statistics.fmean(each[name] for each in latest)
        variances = [_variance(name, each) for each in (peak, *latest)]
        if None in variances:
            continue
        # The best of many evaluations is high by chance, and the more so the more there were.
        errors = STANDARD_ERRORS + math.sqrt(2 * math.log(len(scored) - 2)) / 2
        noise = math.sqrt(2 * statistics.fmean(it or 0 for it in variances) / episodes)
        fall = before - max(each[name] for each in latest)
        if fall <= max(errors * noise, LEAST_FALL * abs(before)):
            continue
        if rise := curves.rise_since(step := int(peak["eval_step"])):
            return Finding(
                CODE,
                "warning",
                f"The training reward rises while {name} falls on the held-out prompts.",
                (
                    f"{name} was {before:.3g} at step {step}, and {now:.3g} in the last two evaluations, of "
                    f"{episodes:g} episodes each.",
                    f"The mean training reward went from {rise[0]:.3g} to {rise[1]:.3g} meanwhile.",
                ),
                "Read the best recent episodes, in runs.open(...).episodes. If they earn the reward without "
                "doing the task, mend the reward or its weights. If they do the task, add more varied "
                "prompts, or raise kl_coef.",
                facts={"metric": name, "best": before, "best_step": step, "latest": now},
            )
    return None


def _variance(name: str, evaluation: dict[str, float]) -> float | None:
    """Of one episode's score, at most. None if it can't be told."""
    if name == "eval_reward":
        return evaluation["eval_std"] ** 2 if "eval_std" in evaluation else None
    share = evaluation[name]
    return share * (1 - share) if 0 <= share <= 1 else None

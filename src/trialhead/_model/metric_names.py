"""What a metric's name says about which way is better."""

from __future__ import annotations

import re

from trialhead._model.specs import Mode, Objective, Retention

_BETTER: dict[Mode, set[str]] = {
    "min": {"loss", "error", "err", "mse", "rmse", "mae", "perplexity", "ppl", "nll", "wer"},
    "max": {"acc", "accuracy", "f1", "auc", "auroc", "precision", "recall", "reward", "r2", "bleu", "iou"},
}
_RISING = {
    *("training_iteration", "iterations_since_restore", "time_total_s", "timestamp", "timesteps_total"),
    *("epoch", "step", "global_step", "iteration"),
}


def usual_mode(metric: str) -> Mode | None:
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    modes = [mode for mode, known in _BETTER.items() if words & known]
    return modes[0] if len(modes) == 1 and not words & {"neg", "negative", "minus"} else None


def retention_of(
    num_to_keep: int | None,
    attribute: str | None,
    order: str | None,
    metric: str | None = None,
    mode: str | None = None,
    keep_best_trials: int | None = None,
) -> Retention:
    """A `CheckpointConfig` with its order filled in.

    The run's mode decides, unless the names say that it is about something else, as "loss" is to "accuracy".
    """
    score, known = None, order
    if attribute:
        rises = attribute in _RISING or (attribute == "score" and mode is None)
        usual = "max" if rises else usual_mode(attribute)
        is_like_the_metric = attribute == metric or (usual and usual == usual_mode(metric or ""))
        known = order or (mode if is_like_the_metric else None) or usual
        score = Objective(attribute, "min" if (known or mode) == "min" else "max")
    each, trials = (count and int(count) for count in (num_to_keep, keep_best_trials))
    return Retention(each, score, trials, order_guessed=bool(score and not known))

"""What the schedulers that compare trials by a metric have in common."""

from __future__ import annotations

import math
import random
import warnings
from typing import TYPE_CHECKING, Any

from trialhead._model.checks import near_match
from trialhead.tune.result import DEFAULT_METRIC
from trialhead.tune.schedulers.trial_scheduler import TrialScheduler

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


class ScoringScheduler(TrialScheduler):
    """Reads results as (time, score), where a higher score is better whatever the mode."""

    _takes_several_objectives = False

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        if mode not in (None, "min", "max"):
            raise ValueError(f'{type(self).__name__} got mode={mode!r}. Use "min" or "max".')
        if not isinstance(time_attr, str):
            raise ValueError(
                f"{type(self).__name__} got time_attr={time_attr!r}. Name a result key that grows as a "
                'trial trains, such as "training_iteration".'
            )
        self._time_attr, self._metric, self._mode = time_attr, metric, mode
        self._seed = 0
        self._time_attr_checked = False

    @property
    def time_attr(self) -> str:
        """The result key that measures progress."""
        return self._time_attr

    def set_search_properties(self, metric: Any, mode: Any, **spec: Any) -> bool:
        if isinstance(mode, list) and self._metric and self._mode in ("min", "max"):
            metric = mode = None  # It goes by its own.
        elif isinstance(mode, list) and not self._takes_several_objectives:
            raise ValueError(
                f"{type(self).__name__} compares trials by one metric, and the run has {metric!r}. Give it "
                'a metric and a mode of its own, or use scheduler="auto", which judges by all of them.'
            )
        if not super().set_search_properties(metric, mode, **spec):
            return False
        self._seed = spec.get("seed", self._seed)
        self._require_objective()
        return True

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        self._require_objective()

    def _require_objective(self) -> None:
        if self._mode is None:
            raise ValueError(
                f"{type(self).__name__} has to compare trials, but has metric={self._metric!r} and no mode. "
                'Give both, as in TuneConfig(metric="loss", mode="min").'
            )
        self._metric = self._metric or DEFAULT_METRIC

    def _read(self, result: dict[str, Any]) -> tuple[float, float] | None:
        """The result's time and score, or None if it lacks either."""
        if (score := self._number(result, self._metric)) is None or (time := self._time(result)) is None:
            return None
        return time, self._signed(score)

    def _time(self, result: dict[str, Any]) -> float | None:
        time = self._number(result, self._time_attr)
        if not self._time_attr_checked:
            self._time_attr_checked = True
            if time is None:
                self._warn_of_missing_time(result)
        return time

    def _warn_of_missing_time(self, result: dict[str, Any]) -> None:
        near = near_match(self._time_attr, list(map(str, result)))
        warnings.warn(
            f"{type(self).__name__} has time_attr={self._time_attr!r}, but the first result lacks that key, "
            f"and such results are never judged. {f'Did you mean {near!r}? ' if near else ''}"
            'Report it with the metric, or use time_attr="training_iteration".',
            stacklevel=1,
        )

    def _number(self, result: dict[str, Any], key: str | None) -> float | None:
        value = result.get(key or DEFAULT_METRIC)
        try:
            return None if value is None else float(value)
        except (TypeError, ValueError):
            raise ValueError(
                f"{type(self).__name__} needs a number for {key!r}, but a trial reported {value!r}."
            ) from None

    def _signed(self, value: float) -> float:
        """Turn a metric's value into a score, or back."""
        return -value if self._mode == "min" else value

    def _written(self, score: float) -> str:
        return "NaN" if math.isnan(score) else f"{self._signed(score):g}"

    @property
    def _worse(self) -> str:
        return "above" if self._mode == "min" else "below"

    def _random(self, *decision: object) -> random.Random:
        """A generator for one decision, so that a restored run draws what the first one drew."""
        return random.Random("/".join(map(str, (self._seed, *decision))))

    def _check_range(
        self,
        name: str,
        value: Any,
        *,
        above: float = -math.inf,
        at_least: float = -math.inf,
        at_most: float = math.inf,
    ) -> None:
        """Refuse a setting that is not a number within the bounds."""
        try:
            if value > above and at_least <= value <= at_most:
                return
        except TypeError:
            pass
        bounds = {"above": above, "of at least": at_least, "at most": at_most}
        wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"{type(self).__name__} got {name}={value!r}. Use a number {wanted}.")


def explain(controller: TuneController, trial: Trial, kind: str, message: str, **facts: Any) -> None:
    """Record a decision's reason. Users' unit tests may pass None, or a stand-in that takes no reasons."""
    if hasattr(controller, "explain"):
        controller.explain(trial, kind, message, **facts)


def rankable(score: float) -> float:
    """NaN and infinity of either sign mean that a trial diverged, and rank below every number."""
    return score if math.isfinite(score) else -math.inf

"""Stoppers that wait for a metric to stop moving."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any

from trialhead.tune.stopper.stopper import Stopper, is_number


class _PlateauStopper(Stopper):
    def __init__(self, metric: str, std: float) -> None:
        if not (is_number(std) and std >= 0):
            raise ValueError(f"{type(self).__name__} got std={std!r}. Use a number of at least 0.")
        self._metric, self._std = metric, std
        self._first_result = True

    def _check_whole(self, name: str, value: object, at_least: int) -> None:
        if not (isinstance(value, Integral) and int(value) >= at_least):
            raise ValueError(
                f"{type(self).__name__} got {name}={value!r}. Use a whole number from {at_least} up."
            )

    def _value(self, result: dict[str, Any]) -> float | None:
        value = _look_up(result, self._metric)
        if value is None and self._first_result:
            warnings.warn(
                f"{type(self).__name__} watches {self._metric!r}, but the first result has only "
                f"{', '.join(map(str, result))}. Results without it are skipped.",
                stacklevel=3,
            )
        self._first_result = False
        return None if value is None else float(value)


class TrialPlateauStopper(_PlateauStopper):
    """Stops a trial when its metric has stopped moving.

    Args:
        metric: The result key to watch.
        std: The trial stops when the standard deviation of its last values is below this.
        num_results: How many of its last values count.
        grace_period: No trial is stopped before it has reported this many results.
        metric_threshold: No trial is stopped while its value is worse than this.
        mode: "min" or "max": which way is better. `metric_threshold` needs it.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(metric, std)
        self._check_whole("num_results", num_results, at_least=1)
        self._check_whole("grace_period", grace_period, at_least=0)
        if mode not in ("min", "max") and (mode is not None or metric_threshold is not None):
            raise ValueError(
                f'TrialPlateauStopper got mode={mode!r}. Use "min" or "max", to say which side of '
                "metric_threshold is good enough."
            )
        self._mode = mode
        self._num_results, self._grace_period, self._threshold = num_results, grace_period, metric_threshold
        self._results_seen: dict[str, int] = defaultdict(int)
        self._recent: dict[str, deque[float]] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._results_seen[trial_id] += 1
        if (value := self._value(result)) is None:
            return False
        recent = self._recent.setdefault(trial_id, deque(maxlen=int(self._num_results)))
        recent.append(value)
        if self._results_seen[trial_id] < self._grace_period or len(recent) < self._num_results:
            return False
        return self._meets_threshold(value) and _deviation(recent) < self._std

    def _describe(self) -> str:
        return (
            f"TrialPlateauStopper(metric={self._metric!r}, std={self._std}, num_results={self._num_results})"
        )

    def _meets_threshold(self, value: float) -> bool:
        if self._threshold is None:
            return True
        return value <= self._threshold if self._mode == "min" else value >= self._threshold


class ExperimentPlateauStopper(_PlateauStopper):
    """Stops the run when its best results are close together. One trial can supply them all.

    Args:
        metric: The result key to watch.
        std: The run stops when the standard deviation of the best values is at most this.
        top: How many of the best values count.
        mode: "min" or "max": which way is better.
        patience: For how many results in a row that must hold.
    """

    def __init__(
        self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0
    ) -> None:
        super().__init__(metric, std)
        self._check_whole("top", top, at_least=2)
        self._check_whole("patience", patience, at_least=0)
        if mode not in ("min", "max"):
            raise ValueError(f'ExperimentPlateauStopper got mode={mode!r}. Use "min" or "max".')
        self._mode = mode
        self._top, self._patience = top, patience
        self._best: list[float] = []
        self._results_on_plateau = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := self._value(result)) is not None:
            if not math.isnan(value):
                self._best = sorted([*self._best, value], reverse=self._mode == "max")[: self._top]
            self._results_on_plateau = self._results_on_plateau + 1 if self.has_plateaued() else 0
        return self.stop_all()

    def has_plateaued(self) -> bool:
        """Whether there are `top` values, and they are within `std` now."""
        return len(self._best) == self._top and _deviation(self._best) <= self._std

    def stop_all(self) -> bool:
        return self._results_on_plateau >= max(self._patience, 1)

    def _describe(self) -> str:
        return (
            f"ExperimentPlateauStopper(metric={self._metric!r}, std={self._std}, top={self._top}, "
            f"patience={self._patience})"
        )


def _deviation(values: Collection[float]) -> float:
    """The population standard deviation; NaN, which is below no limit, if any value is not finite."""
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) * (value - mean) for value in values) / len(values))


def _look_up(result: Mapping[str, Any], key: str) -> Any:
    """Stoppers see nested results, where "a/b" may be one key or a path."""
    if key in result:
        return result[key]
    head, _, rest = key.partition("/")
    inner = result.get(head)
    return _look_up(inner, rest) if isinstance(inner, Mapping) else None

"""The searching half of BOHB (Falkner et al., arXiv:1807.01774)."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from trialhead._model.checks import check_count
from trialhead.tune.search.auto._axes import Array, Levels
from trialhead.tune.search.auto._config_space import ConfigSpaceCube, domains_of, is_config_space
from trialhead.tune.search.auto._cube import Cube
from trialhead.tune.search.auto._history import FAILED
from trialhead.tune.search.auto._model_search import ModelSearch

__all__ = ["TuneBOHB"]

_BUDGET = "hyperband_info/budget"
_UNIFORM_SPREAD = math.sqrt(1 / 12)
_MOST_CENTRES = 500  # Of each density, so that a suggestion's cost stops growing.

# Each setting's default, and its least and greatest value.
_SETTINGS: dict[str, tuple[float, float, float]] = {
    "min_points_in_model": (0, 0, math.inf),
    "top_n_percent": (15, 1, 99),
    "num_samples": (64, 1, 100_000),
    "random_fraction": (1 / 3, 0, 1),
    "bandwidth_factor": (3, 1e-3, 1e3),
    "min_bandwidth": (1e-3, 1e-9, 1),
}


class TuneBOHB(ModelSearch):
    """Suggests configs that are likely among good trials and unlikely among bad ones.

    With `HyperBandForBOHB` it compares trials at the largest budget that has enough results. With any other
    scheduler it compares their last results. It needs no other package.

    Args:
        space: A dict of domains or a `ConfigSpace.ConfigurationSpace`. Defaults to `param_space`.
        bohb_config: Any of `min_points_in_model` (at least one more than the number of parameters),
            `top_n_percent` (15), `num_samples` (64), `random_fraction` (1/3), `bandwidth_factor` (3) and
            `min_bandwidth` (0.001).
        metric: The result key to optimise. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        points_to_evaluate: Configs to try first.
        seed: Wins over `TuneConfig(seed=)`.
        max_concurrent: The most trials that run at once, or 0 for no limit. Paused trials don't count.
    """

    def __init__(
        self,
        space: Any = None,
        bohb_config: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        max_concurrent: int = 0,
    ) -> None:
        self._settings = _checked_settings(bohb_config or {})
        self._max_concurrent = check_count("max_concurrent", max_concurrent, least=0)
        self._paused: set[str] = set()
        self._config_space = space if is_config_space(space) else None
        domains = space if self._config_space is None else domains_of(space)
        super().__init__(domains or None, metric, mode, points_to_evaluate, seed)

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        self._max_concurrent = max_concurrent
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if 0 < self._max_concurrent <= len(self._rows.keys() - self._paused):
            return None
        return super().suggest(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        super().on_trial_result(trial_id, result)
        self._file_under_budget(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if not error:
            self._file_under_budget(trial_id, result or {})
        self._paused.discard(trial_id)
        super().on_trial_complete(trial_id, result, error)

    def on_pause(self, trial_id: str) -> None:
        """A trial waits at a milestone, and no longer counts towards `max_concurrent`."""
        self._paused.add(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        """A paused trial may go on, and counts again."""
        self._paused.discard(trial_id)

    def _file_under_budget(self, trial_id: str, result: dict[str, Any]) -> None:
        row, loss = self._rows.get(trial_id), self._loss(result)
        if _BUDGET in result and row is not None and loss is not None:
            self._by_budget.setdefault(result[_BUDGET], {})[row] = loss if math.isfinite(loss) else FAILED

    def _make_cube(self, space: Mapping[str, Any]) -> Cube:
        return Cube(space) if self._config_space is None else ConfigSpaceCube(space, self._config_space)

    def _use_space(self, space: Mapping[str, Any]) -> None:
        super()._use_space(space)
        self._by_budget: dict[float, dict[int, float]] = {}

    def _smallest_group(self) -> int:
        return max(int(self._settings["min_points_in_model"]), self._cube.size + 1)

    def _warmup_size(self) -> int:
        return self._smallest_group() + 2

    def _ranked_trials(self) -> Array:
        """The points to compare, best first. A trial that failed comes last at every budget."""
        losses = self._history.losses
        full = [budget for budget, rows in self._by_budget.items() if len(rows) >= self._warmup_size()]
        if full:
            at_budget = self._by_budget[max(full)]
            losses = np.where(losses == FAILED, FAILED, np.nan)
            losses[list(at_budget)] = list(at_budget.values())
        known = np.flatnonzero(~np.isnan(losses))
        return self._history.points[known[np.argsort(losses[known], kind="stable")]]

    def _rank(self, rng: np.random.Generator) -> Array:
        cube, settings = self._cube, self._settings
        anywhere = cube.snap(rng.random((256, cube.size)))
        if rng.random() < settings["random_fraction"]:
            return anywhere
        ranked = self._ranked_trials()
        top = int(len(ranked) * settings["top_n_percent"] / 100)
        good = _Density(ranked[: max(top, self._smallest_group())], cube, settings["min_bandwidth"])
        bad = _Density(
            ranked[-max(len(ranked) - top, self._smallest_group()) :], cube, settings["min_bandwidth"]
        )
        points = cube.snap(good.draw(rng, int(settings["num_samples"]), settings["bandwidth_factor"]))
        return np.vstack([points[np.argsort(bad.log_at(points) - good.log_at(points))], anywhere])


class _Density:
    """A kernel density estimate, with widths by Scott's rule. An inactive axis (NaN) says nothing."""

    def __init__(self, centres: Array, cube: Cube, least_width: float) -> None:
        self._centres = centres = centres[:: math.ceil(len(centres) / _MOST_CENTRES)]
        self._categorical = cube.categorical
        self._levels = np.array([axis.count if isinstance(axis, Levels) else 1 for axis in cube.axes])
        active = (column[~np.isnan(column)] for column in centres.T)
        spread = np.array([column.std() if len(column) > 1 else _UNIFORM_SPREAD for column in active])
        # For a categorical axis, the width is the chance of drawing the category anew.
        spread = np.where(self._categorical, np.maximum(spread, _UNIFORM_SPREAD), spread)
        self._widths = np.maximum(1.06 * spread * len(centres) ** (-1 / (cube.size + 4)), least_width)

    def draw(self, rng: np.random.Generator, count: int, widening: float) -> Array:
        centres = self._centres[rng.integers(len(self._centres), size=count)]
        widths, fresh = self._widths * widening, rng.random(centres.shape)
        below, above = special.ndtr(-centres / widths), special.ndtr((1 - centres) / widths)
        numeric = centres + widths * special.ndtri(below + fresh * (above - below))
        categories = np.where(rng.random(centres.shape) < self._widths, fresh, centres)
        return np.where(np.isnan(centres), fresh, np.where(self._categorical, categories, numeric))

    def log_at(self, points: Array) -> Array:
        total = np.zeros((len(points), len(self._centres)))
        for axis, width in enumerate(self._widths):
            gaps = points[:, axis, None] - self._centres[:, axis]
            if self._categorical[axis]:
                term = np.log(width + (gaps == 0) * (1 - width) * self._levels[axis])
            else:
                term = -0.5 * (gaps / width) ** 2 - math.log(width * math.sqrt(2 * math.pi))
            total += np.where(np.isnan(gaps), 0.0, term)
        density: Array = special.logsumexp(total, axis=1) - math.log(len(self._centres))
        return density


def _checked_settings(given: Mapping[str, Any]) -> dict[str, float]:
    if unknown := given.keys() - _SETTINGS.keys():
        raise ValueError(f"bohb_config has {sorted(unknown)}. Its keys are {', '.join(_SETTINGS)}.")
    settings = {}
    for name, (default, least, most) in _SETTINGS.items():
        value = default if given.get(name) is None else given[name]
        if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
            raise ValueError(f"bohb_config has {name}={value!r}. Give a number from {least:g} to {most:g}.")
        settings[name] = float(value)
    return settings

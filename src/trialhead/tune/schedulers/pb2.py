"""Population based bandits (Parker-Holder et al., arXiv:2002.02518)."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from trialhead._model.errors import TuneError
from trialhead.tune.schedulers._population import Config, PopulationScheduler
from trialhead.tune.search._space import copy_containers

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


_MAX_INTERVALS = 1000

_Path = tuple[str, ...]


class PB2(PopulationScheduler):
    """Population based training whose new values come from a model of what has made scores rise.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        perturbation_interval: The time between a trial's turns.
        hyperparam_bounds: `[low, high]` for each key to explore, or a dict of more keys. A key stays whole if
            its bounds and all its starting values are ints, unless the bounds are `[0, 1]`.
        quantile_fraction: The share of the population that counts as the worst, and as the best.
        log_config: Whether to write `pbt_global.txt` and `pbt_policy_<trial_id>.txt` in the run's folder.
        require_attrs: False skips results that lack the time or the metric, rather than raising.
        synch: Whether all trials wait for each other at every turn.
        custom_explore_fn: Takes the new config, and returns the one to use.
    """

    _name = "PB2"

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        hyperparam_bounds: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
        custom_explore_fn: Callable[[Config], Config] | None = None,
    ) -> None:
        super().__init__(
            time_attr,
            metric,
            mode,
            perturbation_interval=perturbation_interval,
            burn_in_period=0,
            quantile_fraction=quantile_fraction,
            custom_explore_fn=custom_explore_fn,
            log_config=log_config,
            require_attrs=require_attrs,
            synch=synch,
        )
        self._bounds = dict(_checked_bounds(hyperparam_bounds or {}, ()))
        if not self._bounds:
            raise TuneError(
                'PB2 has nothing to explore. Give hyperparam_bounds, such as {"lr": [1e-4, 1e-1]}.'
            )
        self._whole = {
            path
            for path, (low, high) in self._bounds.items()
            if (low, high) != (0, 1) and isinstance(low, Integral) and isinstance(high, Integral)
        }
        self._intervals: deque[tuple[list[float], float]] = deque(maxlen=_MAX_INTERVALS)
        self._interval_start: dict[str, tuple[float, float]] = {}
        self._untested: set[str] = set()  # Clones that have not had a turn with their new values.

    def _fill(self, config: Config, rng: random.Random) -> None:
        for path, (low, high) in self._bounds.items():
            value = _section(config, path).setdefault(path[-1], rng.uniform(low, high))
            if not isinstance(value, Real):
                raise ValueError(f"PB2 explores numbers, but the config has {value!r} at {'/'.join(path)!r}.")
            if not isinstance(value, Integral):
                self._whole.discard(path)

    def _on_turn(self, trial: Trial, time: float, score: float) -> None:
        if trial.trial_id in self._interval_start:
            start, start_score = self._interval_start[trial.trial_id]
            if time > start and math.isfinite(start_score):
                gain = (score - start_score) / (time - start)
                self._intervals.append(([start, start_score, *self._position(trial.config)], gain))
        self._interval_start[trial.trial_id] = time, score
        self._untested.discard(trial.trial_id)

    def _on_clone(self, trial: Trial, donor: Trial) -> None:
        self._interval_start[trial.trial_id] = self._interval_start[donor.trial_id]
        self._untested.add(trial.trial_id)

    def _explore(self, controller: TuneController, trial: Trial, donor: Trial, rng: random.Random) -> Config:
        from trialhead.tune.schedulers._bandit import choose_position

        config: Config = copy_containers(dict(donor.config))
        context = self._interval_start[donor.trial_id]
        if not self._intervals or self._members[donor.trial_id].turns < 2:
            return config
        pending = [
            self._position(other.config)
            for other in self._population(controller)
            if other.trial_id in self._untested
        ]
        position = choose_position(self._intervals, context, pending, seed=rng.getrandbits(64))
        for (path, (low, high)), share in zip(self._bounds.items(), position, strict=True):
            section, value = _section(config, path), min(max(low + share * (high - low), low), high)
            if isinstance(section[path[-1]], bool):
                section[path[-1]] = bool(round(value))
            else:
                section[path[-1]] = round(value) if path in self._whole else float(value)
        return config

    def _position(self, config: Config) -> list[float]:
        """Where the config lies between the bounds, from 0 to 1 for each key."""
        return [
            (float(_section(config, path)[path[-1]]) - low) / (high - low or 1)
            for path, (low, high) in self._bounds.items()
        ]


def _section(config: Config, path: _Path) -> Config:
    for key in path[:-1]:
        config = config.setdefault(key, {})
        if not isinstance(config, dict):
            raise ValueError(
                f"hyperparam_bounds nests keys under {key!r}, but the config has {config!r} there."
            )
    return config


def _checked_bounds(bounds: Any, path: _Path) -> Iterator[tuple[_Path, tuple[Any, Any]]]:
    match bounds:
        case Mapping():
            for key, inner in bounds.items():
                yield from _checked_bounds(inner, (*path, key))
        case [Real() as low, Real() as high] if path and -math.inf < float(low) <= float(high) < math.inf:
            yield path, (low, high)
        case _:
            where = "hyperparam_bounds" + "".join(f"[{key!r}]" for key in path)
            raise ValueError(f"{where} is {bounds!r}. Give each key two finite numbers, [low, high].")

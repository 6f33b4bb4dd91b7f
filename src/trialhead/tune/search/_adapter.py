"""What the searchers that drive an outside optimiser share."""

from __future__ import annotations

import importlib
import math
import os
import random
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from trialhead._model.errors import MissingExtraError
from trialhead._model.secrets import hide_secrets
from trialhead._model.values import lookup
from trialhead.tune.result import DEFAULT_METRIC
from trialhead.tune.search._dimensions import Dimensions, Feature
from trialhead.tune.search._earlier import Constants, plain_config
from trialhead.tune.search._points import checked_points, pin
from trialhead.tune.search._resolve import resolve
from trialhead.tune.search._space import parse, varying_keys
from trialhead.tune.search.searcher import Searcher, refuse_several_objectives

Config = dict[str, Any]


def require(module: str, searcher: str, package: str, extra: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtraError(searcher, package, extra) from error


class Adapter(Searcher):
    """Keeps the space, the seed, the starting points and the live trials. A subclass talks to its library.

    The library gets a new seed for each suggestion, made from the searcher's seed and the suggestion's
    number. So the next suggestion depends only on what was suggested and heard, replayed or not.
    """

    replayable = True
    _takes_several_objectives = False
    _features: tuple[Feature, ...] = ()
    _constants = Constants()
    _worst_loss: float | None = None

    def __init__(
        self,
        space: Any,
        metric: str | list[str] | None,
        mode: str | list[str] | None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None,
        seed: int | None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        if not self._takes_several_objectives:
            refuse_several_objectives(self, metric, mode)
        super().__init__(metric, mode)
        self._has_own_space = space is not None and not (isinstance(space, dict) and not space)
        self._space = space
        self._own_seed = seed
        self._seed: object = os.urandom(8).hex() if seed is None else seed
        self._points = checked_points(points_to_evaluate)
        self._evaluated: list[tuple[Config, Any]] = []
        if evaluated_rewards:
            if len(evaluated_rewards) != len(self._points):
                raise ValueError(
                    f"There are {len(evaluated_rewards)} evaluated_rewards for {len(self._points)} "
                    "points_to_evaluate. Give one reward for each point."
                )
            self._evaluated, self._points = list(zip(self._points, evaluated_rewards, strict=True)), []
        self._dimensions: Dimensions | None = None
        self._is_open = False
        self._suggested = self._added = self._results = 0
        self._live: dict[str, Any] = {}
        self._latest_id = ""

    # What a subclass defines. A handle is whatever it needs to name a trial to its library.

    def _open(self) -> None:
        """Set the library up. `_dimensions` is None if the space is in the library's own terms."""
        raise NotImplementedError

    def _ask(self, trial_id: str, seed: int) -> tuple[Config, Any] | str | None:
        """A new config and its handle, `FINISHED`, or None to be asked later."""
        raise NotImplementedError

    def _attach(self, trial_id: str, config: Config) -> Any:
        """The handle for a config that was chosen elsewhere, or None if it is outside the space."""
        raise NotImplementedError

    def _tell(self, handle: Any, values: list[float] | None, result: Mapping[str, Any]) -> None:
        """End a trial with one value for each metric, or with None as failed. Infinity means diverged."""
        raise NotImplementedError

    def _reattach(self, trial_id: str, config: Config, seed: int) -> Any:
        """The handle for a config that `_ask` gave before a restore."""
        return self._attach(trial_id, config)

    def _ask_at_point(self, trial_id: str, point: Config, seed: int) -> tuple[Config, Any]:
        """The config and handle for a starting point. Keys that it leaves out are drawn."""
        config = point
        if self._dimensions is not None:
            config, _ = resolve(parse(pin(self._space, point, warn=False)), str(seed))
        return config, self._attach(trial_id, config)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        before, self._constants = self._constants, Constants(config or {})
        if self._suggested:  # It has served before, and goes on from what it learned there.
            if changed := self._constants.changed_since(before):
                warnings.warn(
                    f"This {type(self).__name__} has results from a sweep with other constants: "
                    f"{', '.join(changed.values())}. It compares the new scores with those. If they are on "
                    "another scale, make a new searcher.",
                    UserWarning,
                    stacklevel=2,
                )
            self.replayable &= self._has_served_only(spec.get("restored_run"))
            if not self._has_own_space:
                self._switch_space(config)
            return not self._has_own_space
        if self._own_seed is None and spec.get("seed") is not None:
            self._seed = spec["seed"]
        if not self._has_own_space:
            self._space = config or {}
        self._is_open = False
        self._ensure_open()
        return not self._has_own_space

    def _switch_space(self, space: Config) -> None:
        """Take the constants and objects of a space that has the same parameters as the last."""
        dimensions = Dimensions(space, type(self).__name__, self._features)
        if self._dimensions is None or dimensions.outline() != self._dimensions.outline():
            raise ValueError(
                f"This {type(self).__name__} has already searched {hide_secrets(self._space)!r}, and "
                "param_space differs. Make a new searcher, and give it the earlier results with "
                "add_evaluated_trials."
            )
        self._space, self._dimensions = space, dimensions

    def _ensure_open(self) -> None:
        """Sets the library up on first use, and gives it the points that were evaluated elsewhere."""
        if self._is_open:
            return
        name = type(self).__name__
        if not self._mode:
            raise ValueError(f"{name} needs to know what is better. Give TuneConfig(metric=..., mode='min').")
        self._metric = self._metric or DEFAULT_METRIC
        if not self._has_own_space or (isinstance(self._space, dict) and varying_keys(self._space)):
            self._dimensions = Dimensions(self._space or {}, name, self._features)
            for point in self._points:
                pin(self._space, point)
        self._added = self._results = 0
        self._worst_loss = None
        self._open()
        self._is_open = True
        for config, value in self._evaluated:
            self._learn(config, value)

    def suggest(self, trial_id: str) -> Config | str | None:
        self._ensure_open()
        asked: tuple[Config, Any] | str | None
        if self._suggested < len(self._points):
            asked = self._ask_at_point(trial_id, self._points[self._suggested], self._next_seed())
        else:
            asked = self._ask(trial_id, self._next_seed())
        if not isinstance(asked, tuple):
            return asked
        self._record_suggestion(trial_id, asked[1])
        return asked[0]

    def replay_suggestion(self, trial_id: str, config: Config) -> None:
        self._ensure_open()
        if self._suggested < len(self._points):
            handle = self._attach(trial_id, config)
        elif (handle := self._reattach(trial_id, config, self._next_seed())) is None:
            self._warn_unused("configs from before the restore")
        self._record_suggestion(trial_id, handle)

    def on_trial_complete(self, trial_id: str, result: Config | None = None, error: bool = False) -> None:
        if trial_id in self._live:
            self._finish(self._live.pop(trial_id), {} if error or not result else result)

    def add_evaluated_point(
        self,
        parameters: Config,
        value: Any,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        if pruned and intermediate_values:
            value = intermediate_values[-1]  # As for a trial of this run that is stopped early.
        self.replayable = False  # Its constructor arguments no longer say all that it knows.
        self._evaluated.append((plain_config(parameters), None if error else value))
        if self._is_open:
            self._learn(*self._evaluated[-1])

    def _learn(self, config: Config, value: Any) -> None:
        """Gives the library one point that was evaluated elsewhere."""
        if changed := self._constants.changed(config):
            warnings.warn(
                f"{type(self).__name__} doesn't learn from earlier trials with another {', '.join(changed)}, "
                "since their scores may be on another scale. If they aren't, give them to "
                "add_evaluated_point with only the searched keys.",
                UserWarning,
                stacklevel=2,
            )
            return
        self._added += 1
        handle = self._attach(f"evaluated-{self._added}", config)
        if handle is None:
            self._warn_unused("points that were evaluated elsewhere")
            return
        metrics, values = _as_list(self._metric), _as_list(value)
        if value is not None and len(values) != len(metrics):
            raise ValueError(f"The reward {value!r} doesn't match the metrics {metrics}. Give one for each.")
        self._finish(handle, {} if value is None else dict(zip(metrics, map(float, values), strict=True)))

    def _finish(self, handle: Any, result: Mapping[str, Any]) -> None:
        # Told that a trial failed, an optimiser takes its region for unexplored, and sends all others there.
        found = (lookup(result, metric) for metric in _as_list(self._metric))
        values = [
            float(value) if math.isfinite(value) else -math.inf if mode == "max" else math.inf
            for value, mode in zip(found, _as_list(self._mode), strict=False)
            if isinstance(value, int | float)
        ]
        complete = len(values) == len(_as_list(self._metric))
        self._results += complete
        self._tell(handle, values if complete else None, result)

    def _record_suggestion(self, trial_id: str, handle: Any) -> None:
        self._suggested += 1
        self._latest_id = trial_id
        if handle is not None:
            self._live[trial_id] = handle

    def _next_seed(self) -> int:
        return random.Random(f"{self._seed}/{self._suggested}").getrandbits(31)

    def _as_loss(self, value: float) -> float:
        return -value if self._mode == "max" else value

    def _as_finite_loss(self, value: float) -> float | None:
        """For a model that takes no infinity: in its place the worst loss so far, if there is one."""
        if not math.isfinite(loss := self._as_loss(value)):
            return self._worst_loss
        self._worst_loss = loss if self._worst_loss is None else max(self._worst_loss, loss)
        return loss

    def _warn_unused(self, what: str) -> None:
        message = (
            f"{type(self).__name__} can't place some {what} in its space, so it doesn't learn from them. "
            "Each needs a value in range for every searched key, and a stored object must print unlike the "
            "other options of its choice."
        )
        warnings.warn(message, UserWarning, stacklevel=2)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]

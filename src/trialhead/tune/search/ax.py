"""A searcher on Ax's Bayesian optimisation."""

from __future__ import annotations

import contextlib
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trialhead.tune.search._adapter import Adapter, Config, require
from trialhead.tune.search._dimensions import Dimension
from trialhead.tune.search.sample import Categorical, Float, Integer
from trialhead.tune.search.searcher import Searcher

__all__ = ["AxSearch"]

_INITIAL_TRIALS = 5
_OBJECTIVE = "tuned_objective"  # Ax reads an objective as arithmetic, which a metric's name may not survive.
_SETTINGS = ("random_seed", "verbose_logging", "torch_device", "enforce_sequential_optimization")


class AxSearch(Adapter):
    """Searches with Ax.

    Args:
        space: Leave it out to search `param_space`. Or a list of Ax's parameter dicts.
        metric: The result key to optimise.
        mode: "min" or "max".
        points_to_evaluate: Configs to try first.
        parameter_constraints: Linear limits on the config, such as "x + y <= 1".
        outcome_constraints: Limits on other result keys, such as "latency <= 20".
        ax_client: An `ax.Client` that is set up already, with its space and objective.
        ax_kwargs: `random_seed`, `verbose_logging`, `torch_device` or `enforce_sequential_optimization`.
    """

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        parameter_constraints: Sequence[str] | None = None,
        outcome_constraints: Sequence[str] | None = None,
        ax_client: Any = None,
        **ax_kwargs: Any,
    ) -> None:
        ax = require("ax", "AxSearch", "ax-platform")
        if unknown := sorted(ax_kwargs.keys() - set(_SETTINGS)):
            raise TypeError(
                f"AxSearch doesn't take {unknown}. Set up an ax.Client, and pass it as ax_client."
            )
        if ax_client is not None:
            if not isinstance(ax_client, ax.Client):
                raise TypeError(
                    f"ax_client is a {type(ax_client).__name__}. Give an ax.Client, Ax's current API."
                )
            if space or parameter_constraints or outcome_constraints or ax_kwargs:
                raise ValueError(
                    "An ax_client has its own space, constraints and settings. Give them there only."
                )
            self.replayable = False  # It changes as the search goes on.
        if isinstance(space, list):
            space = {each["name"]: _domain(each) for each in space}
        super().__init__(ax_client or space, metric, mode, points_to_evaluate, ax_kwargs.get("random_seed"))
        self._given_client, self._settings = ax_client, ax_kwargs
        self._parameter_constraints = list(parameter_constraints or ())
        self._outcome_constraints = list(outcome_constraints or ())

    def _open(self) -> None:
        import ax

        if self._dimensions is None:
            self._client = self._given_client
            self._outcomes = set(self._client._experiment.metrics)
            return
        self._client = ax.Client()
        self._outcomes = set(re.findall(r"[A-Za-z_][\w/.]*", " ".join(self._outcome_constraints)))
        with self._logging():
            parameters = [_parameter(each) for each in self._dimensions]
            self._client.configure_experiment(parameters, self._parameter_constraints)
            self._client.configure_optimization(f"-{_OBJECTIVE}", self._outcome_constraints)

    def _ask(self, trial_id: str, seed: int) -> tuple[Config, Any] | str | None:
        from ax.exceptions.core import DataRequiredError, OptimizationComplete
        from ax.exceptions.generation_strategy import MaxParallelismReachedException
        from ax.utils.common.random import with_rng_seed

        try:
            with self._logging(), with_rng_seed(seed):
                if self._dimensions is not None:
                    # A new strategy knows only the trials, so it is the same after a restore.
                    self._client.configure_generation_strategy(
                        initialization_budget=_INITIAL_TRIALS,
                        initialization_random_seed=seed,
                        initialize_with_center=False,
                        allow_exceeding_initialization_budget=not self._may_wait(),
                        torch_device=self._settings.get("torch_device"),
                    )
                trials = self._client.get_next_trials(max_trials=1)
        except (DataRequiredError, MaxParallelismReachedException):
            return None
        except OptimizationComplete:
            return Searcher.FINISHED
        if not trials:
            return None
        ((index, params),) = trials.items()
        if self._dimensions is None:
            return dict(params), index
        return self._dimensions.decode(lambda each: each.from_position(params[each.name])), index

    def _may_wait(self) -> bool:
        """Before 1.3, Ax counts failed trials against its initial ones, and would then wait for ever."""
        is_sequential = self._settings.get("enforce_sequential_optimization", True)
        return bool(is_sequential and self._client._experiment.running_trial_indices)

    def _attach(self, trial_id: str, config: Config) -> Any:
        params = config if self._dimensions is None else self._dimensions.encode(config, positions=True)
        if params is None:
            return None
        try:
            with self._logging():
                return self._client.attach_trial(params)
        except ValueError:  # It breaks a constraint.
            return None

    def _tell(self, handle: Any, values: list[float] | None, result: Mapping[str, Any]) -> None:
        found = {name: result.get(name) for name in self._outcomes}
        data = {name: float(value) for name, value in found.items() if isinstance(value, int | float)}
        if values is not None and self._dimensions is not None:
            loss = self._as_finite_loss(values[0])
            data[_OBJECTIVE] = math.nan if loss is None else loss
        with self._logging():
            if values is None or not all(map(math.isfinite, data.values())):
                self._client.mark_trial_failed(handle)
            else:
                self._client.complete_trial(handle, raw_data=data)

    def warmup(self) -> tuple[int, int] | None:
        return (self._results, _INITIAL_TRIALS) if self._given_client is None else None

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        """Ax logs every trial, which would run through the progress display."""
        handlers = [] if self._settings.get("verbose_logging") else logging.getLogger("ax").handlers
        with contextlib.ExitStack() as restore:
            for handler in handlers:
                restore.callback(handler.setLevel, handler.level)
                handler.setLevel(logging.ERROR)
            yield


def _parameter(each: Dimension) -> Any:
    import ax

    if each.kind == "choice":
        return ax.ChoiceParameterConfig(each.name, list(range(len(each.options))), "int", is_ordered=False)
    scaling = "log" if each.log else "linear"
    return ax.RangeParameterConfig(each.name, (each.low, each.high), each.kind, scaling=scaling)


def _domain(parameter: Mapping[str, Any]) -> Any:
    """One of Ax's parameter dicts as a domain."""
    kind, log = parameter.get("type"), bool(parameter.get("log_scale"))
    known = {"name", "type", "value_type", "bounds", "log_scale", "values", "value"}
    if kind not in ("range", "choice", "fixed") or parameter.keys() - known:
        raise ValueError(
            f"AxSearch can't read the parameter {parameter!r}. It takes the types range, choice and fixed, "
            f"with the keys {sorted(known)}. For more, set up an ax.Client and pass it as ax_client."
        )
    if kind != "range":
        return Categorical(parameter["values"]) if kind == "choice" else parameter["value"]
    low, high = parameter["bounds"]
    whole = parameter.get("value_type", "int" if type(low) is type(high) is int else "float") == "int"
    return Integer(low, high + 1, log=log) if whole else Float(low, high, log=log)

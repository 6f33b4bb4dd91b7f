"""Ray's `BayesOptSearch`, on trialhead's own Gaussian process."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trialhead._model.checks import check_count
from trialhead._model.secrets import hide_secrets
from trialhead.tune.search.auto._acquire import log_expected_improvement, maximise
from trialhead.tune.search.auto._axes import Array
from trialhead.tune.search.auto._earlier_run import read_earlier_trials
from trialhead.tune.search.auto._model_search import ModelSearch
from trialhead.tune.search.auto._surrogate import Surrogate, standardise
from trialhead.tune.search.sample import uniform

__all__ = ["BayesOptSearch"]

logger = logging.getLogger("trialhead.search")

_UTILITY = {"kind": "ucb", "kappa": 2.576, "xi": 0.0}


class _DefaultSeed(int):
    """Tells the default from a 42 that the user wrote."""


_DEFAULT_SEED = _DefaultSeed(42)


class BayesOptSearch(ModelSearch):
    """Plain Bayesian optimisation. It needs no other package, and also takes log, integer and choice domains.

    Args:
        space: Leave it out to search `param_space`. Or `(low, high)` pairs or domains, by keys such as "a/b".
        metric: The result key to optimise. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        points_to_evaluate: Configs to try first.
        utility_kwargs: `kind` is "ucb", "ei" or "poi". `kappa` weighs uncertainty in "ucb". `xi` is the least
            gain, in the metric's units, that counts in the other two.
        random_state: The seed. If it is not given, `TuneConfig(seed=)` takes the place of 42.
        random_search_steps: How many results to gather before the model takes over.
        verbose: Above 0, each suggestion is logged at INFO on "trialhead.search".
        patience: The search ends rather than run one config more often than this. None sets no limit.
        skip_duplicate: Pass over configs that were tried, and end the search when no other is left.
        analysis: An earlier run to learn from: a `ResultGrid`, an `ExperimentAnalysis` or a path.
        repeat_float_precision: Two floats are the same if they agree to this many decimals, measured as a
            share of their range, so that tiny learning rates stay distinct.
    """

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        utility_kwargs: Mapping[str, Any] | None = None,
        random_state: int | None = _DEFAULT_SEED,
        random_search_steps: int = 10,
        verbose: int = 0,
        patience: int | None = 5,
        skip_duplicate: bool = True,
        analysis: Any = None,
        repeat_float_precision: int = 5,
    ) -> None:
        self._utility = _checked_utility(utility_kwargs or {})
        self._random_search_steps = check_count("random_search_steps", random_search_steps, least=0)
        self._patience = math.inf if patience is None else check_count("patience", patience)
        self._digits = min(check_count("repeat_float_precision", repeat_float_precision, least=0), 12)
        self._verbose, self._skip_duplicate = verbose, skip_duplicate
        self._has_default_seed = isinstance(random_state, _DefaultSeed)
        super().__init__(
            _as_domains(space) if space else None, metric, mode, points_to_evaluate, random_state
        )
        if analysis is not None:
            self._start_from("analysis", analysis)

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        if self._has_default_seed and spec.get("seeded"):
            self._own_seed = None
        return super().set_search_properties(metric, mode, config, **spec)

    def register_analysis(self, analysis: Any) -> None:
        """Learns from an earlier run, as the constructor's `analysis` does.

        Args:
            analysis: A `ResultGrid`, an `ExperimentAnalysis` or a path.
        """
        if self._earlier_run is None:
            self._earlier_run = "analysis", []
        self._earlier_run[1].extend(read_earlier_trials("analysis", analysis))
        self.replayable = False

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        suggestion = super().suggest(trial_id)
        if self._verbose:
            logger.info("BayesOptSearch suggests %s for trial %s", hide_secrets(suggestion), trial_id)
        return suggestion

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        super().replay_suggestion(trial_id, config)
        self._surrogate.schedule_refit()

    def _use_space(self, space: Mapping[str, Any]) -> None:
        super()._use_space(space)
        self._surrogate = Surrogate(self._history, self._cube.categorical, standardise)

    def _warmup_size(self) -> int:
        return self._random_search_steps

    def _rank(self, rng: np.random.Generator) -> Array:
        kind, kappa, xi = (self._utility[name] for name in ("kind", "kappa", "xi"))
        margin = xi and xi / self._surrogate.spread()

        def utility(gain: Array, deviation: Array) -> Array:
            if kind == "ucb":
                return gain + float(kappa) * deviation
            if kind == "ei":
                return log_expected_improvement(gain - margin, deviation)
            return (gain - float(margin)) / deviation  # Ranks as the probability of improvement does.

        return maximise(utility, self._surrogate.global_model(), self._cube, rng)

    def _pick(self, ranked: Iterable[Array], seed: str) -> dict[str, Any] | None:
        if self._skip_duplicate:
            return super()._pick(ranked, seed)
        point, config = self._first_allowed(self._cube, ranked, seed)
        return config if self._history.times_tried(point) < self._patience else None

    def _repeat(self, ranked: list[Array], seed: str) -> None:
        return None


def _checked_utility(given: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := given.keys() - _UTILITY.keys():
        raise ValueError(f"utility_kwargs has {sorted(unknown)}. Its keys are kind, kappa and xi.")
    utility: dict[str, Any] = {**_UTILITY, **given}
    if utility["kind"] not in ("ucb", "ei", "poi"):
        raise ValueError(f"utility_kwargs has kind={utility['kind']!r}. Use 'ucb', 'ei' or 'poi'.")
    for name in ("kappa", "xi"):
        if not isinstance(utility[name], numbers.Real) or not math.isfinite(utility[name]):
            raise ValueError(f"utility_kwargs has {name}={utility[name]!r}. Give a finite number.")
    return utility


def _as_domains(space: Any) -> Any:
    if not isinstance(space, Mapping):
        return space
    domains: dict[str, Any] = {}
    for key, value in space.items():
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        if is_pair and all(isinstance(bound, numbers.Real) for bound in value):
            try:
                value = uniform(*value)
            except ValueError as error:
                raise ValueError(f"At '{key}': {error}") from None
        *parents, name = key.split("/")
        section = domains
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = _as_domains(value)
    return domains

"""Bayesian optimisation with nothing to set."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trialhead.tune.search.auto._acquire import log_expected_improvement, maximise
from trialhead.tune.search.auto._axes import Array
from trialhead.tune.search.auto._history import FrontHistory
from trialhead.tune.search.auto._model_search import ModelSearch
from trialhead.tune.search.auto._surrogate import Surrogate, warp

if TYPE_CHECKING:
    from trialhead.tune.search.auto._front import FrontSurrogate


class AutoSearch(ModelSearch):
    """Learns from every trial which config to try next. This is `search_alg="auto"`.

    It takes any `param_space`. A grid counts as a choice, so `num_samples` is the number of trials, and
    `sample_from` functions are called but not modelled. No config is repeated while an untried one remains.

    Suggestions take turns between a Gaussian process of the whole space and one of the best trial's
    neighbourhood, and go where the expected improvement is highest. Under several objectives they go
    where the front is expected to gain the most hypervolume.

    Args:
        metric: The result key to optimise, or a list of them. Defaults to the run's.
        mode: "min" or "max", or a list with one for each metric. Defaults to the run's.
        points_to_evaluate: Configs to try first. Keys that they leave out are drawn at random.
        seed: Wins over `TuneConfig(seed=)`.
        warm_start: Earlier trials to learn from: a `ResultGrid`, the path of a run, or a list of `(config,
            result)` pairs, in which a result of None means that the trial failed. Of trials that ran with
            other constants, it only tries the best configs first.

    Example:
        >>> config = tune.TuneConfig(metric="loss", mode="min", num_samples=50, search_alg="auto")
    """

    _takes_several_objectives = True
    _surrogate: Surrogate | FrontSurrogate

    def __init__(
        self,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        *,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        seed: int | None = None,
        warm_start: Any = None,
    ) -> None:
        super().__init__(None, metric, mode, points_to_evaluate, seed)
        if warm_start is not None:
            self._start_from("warm_start", warm_start)

    def _use_space(self, space: Mapping[str, Any]) -> None:
        super()._use_space(space)
        if isinstance(self._history, FrontHistory):
            from trialhead.tune.search.auto._front import FrontSurrogate

            self._surrogate = FrontSurrogate(self._history, self._cube.categorical)
        else:
            self._surrogate = Surrogate(self._history, self._cube.categorical, warp)

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        self._learn_evaluated()
        self._surrogate.schedule_refit()
        super().replay_suggestion(trial_id, config)

    def _warmup_size(self) -> int:
        return min(max(self._cube.size + 1, 5), 10)

    def _rank(self, rng: np.random.Generator) -> Iterator[Array]:
        if not isinstance(self._surrogate, Surrogate):
            yield from self._surrogate.ranked(self._cube, rng)
            return
        neighbours = min(10 + 3 * self._cube.size, 60)
        is_local_turn = self._suggested % 2 == 0 and self._history.reported >= 1.2 * neighbours
        if is_local_turn and (local := self._surrogate.local_model(neighbours)):
            model, low, high = local
            yield from maximise(log_expected_improvement, model, self._cube, rng, low, high)
        # After a local turn, this is reached only if every config that it came up with had been tried.
        yield from maximise(log_expected_improvement, self._surrogate.global_model(), self._cube, rng)

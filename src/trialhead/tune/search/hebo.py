"""A searcher on HEBO's Bayesian optimisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trialhead._model.checks import check_count
from trialhead.tune.search._adapter import Adapter, Config, require
from trialhead.tune.search._dimensions import Dimension, Params
from trialhead.tune.search._resolve import seeded_globals

__all__ = ["HEBOSearch"]


class HEBOSearch(Adapter):
    """Searches with HEBO 0.3.6, which needs a NumPy older than 1.25.

    Args:
        space: Leave it out to search `param_space`. Or a HEBO `DesignSpace`.
        metric: The result key to optimise.
        mode: "min" or "max".
        points_to_evaluate: Configs to try first.
        evaluated_rewards: Known results of `points_to_evaluate`, which then aren't run.
        random_state_seed: Wins over `TuneConfig(seed=)`.
        max_concurrent: The most trials at once. A `ConcurrencyLimiter` replaces it.
        kwargs: Arguments for HEBO's optimiser, such as `rand_sample`.
    """

    def __init__(
        self,
        space: Any = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        evaluated_rewards: Sequence[float] | None = None,
        random_state_seed: int | None = None,
        max_concurrent: int = 8,
        **kwargs: Any,
    ) -> None:
        require("hebo.optimizers.hebo", "HEBOSearch", "HEBO==0.3.6")
        super().__init__(space, metric, mode, points_to_evaluate, random_state_seed, evaluated_rewards)
        self._max_concurrent, self._kwargs = check_count("max_concurrent", max_concurrent), kwargs

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        self._max_concurrent = max_concurrent
        return False  # The limiter also counts starting points.

    def _open(self) -> None:
        from hebo.design_space.design_space import DesignSpace

        if self._dimensions is not None:
            self._design = DesignSpace().parse([_parameter(each) for each in self._dimensions])
        elif isinstance(self._space, DesignSpace):
            self._design = self._space
        else:
            raise TypeError(
                f"space is {self._space!r}. Give a DesignSpace or tune's domains, or leave it out."
            )
        self._observed: list[tuple[Params, float]] = []
        self._needed = self._optimizer(0).rand_sample

    def _optimizer(self, seed: int) -> Any:
        """HEBO refits for every suggestion, so a new optimiser loses nothing, and suits a restore."""
        import numpy as np
        import pandas as pd
        from hebo.optimizers.hebo import HEBO

        optimizer = HEBO(self._design, scramble_seed=seed, **self._kwargs)
        if self._observed:
            params, losses = zip(*self._observed, strict=True)
            optimizer.observe(pd.DataFrame(list(params)), np.array(losses).reshape(-1, 1))
        return optimizer

    def _ask(self, trial_id: str, seed: int) -> tuple[Config, Any] | None:
        import torch

        if len(self._live) >= self._max_concurrent:
            return None
        with seeded_globals(str(seed)), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            (config,) = self._optimizer(seed).suggest(n_suggestions=1).to_dict("records")
        if self._dimensions is not None:
            params = config
            config = self._dimensions.decode(lambda each: each.from_position(params[each.name]))
        return config, self._attach(trial_id, config)

    def _attach(self, trial_id: str, config: Config) -> Any:
        if self._dimensions is not None:
            return self._dimensions.encode(config, positions=True)
        names = self._design.para_names
        return {name: config[name] for name in names} if config.keys() >= set(names) else None

    def _tell(self, handle: Any, values: list[float] | None, result: Mapping[str, Any]) -> None:
        if values is not None and (loss := self._as_finite_loss(values[0])) is not None:
            self._observed.append((handle, loss))

    def warmup(self) -> tuple[int, int] | None:
        return (len(self._observed), self._needed) if self._is_open else None


def _parameter(each: Dimension) -> dict[str, Any]:
    if each.kind == "choice":
        return {"name": each.name, "type": "cat", "categories": list(range(len(each.options)))}
    linear, log = ("int", "pow_int") if each.kind == "int" else ("num", "pow")
    return {"name": each.name, "type": log if each.log else linear, "lb": each.low, "ub": each.high}

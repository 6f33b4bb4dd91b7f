"""The built-in ways for `ResourceChangingScheduler` to hand out spare CPUs and GPUs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from trialhead._model.rebuildable import Rebuildable
from trialhead._model.values import as_number, lookup
from trialhead.tune.execution.placement_groups import PlacementGroupFactory

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController
    from trialhead.tune.schedulers.resource_changing_scheduler import ResourceChangingScheduler

Bundle = dict[str, float]

_ROUNDING = 1e-9


class DistributeResources(Rebuildable):
    """Shares what is spare evenly among the unfinished trials. None gets less than it first asked for.

    Args:
        add_bundles: Whether a trial grows by more bundles, rather than within its one bundle.
        increase_by: The step by which it grows. Defaults to the CPUs and GPUs of its last bundle.
        increase_by_times: The most steps that a trial gets, or -1 for no limit.
        reserve_resources: What is never handed out.
    """

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
    ) -> None:
        self.add_bundles, self.increase_by_times = add_bundles, increase_by_times
        self.increase_by = None if increase_by is None else as_bundle(increase_by)
        self.reserve_resources = as_bundle(reserve_resources or {})
        if self.increase_by == {}:
            raise ValueError(
                f'increase_by is {increase_by!r}, which adds nothing. Give a step, such as {{"CPU": 1}}.'
            )

    def __call__(
        self,
        tune_controller: TuneController,
        trial: Trial,
        result: dict[str, Any],
        scheduler: ResourceChangingScheduler,
    ) -> PlacementGroupFactory | None:
        base = scheduler.first_request(trial)
        if len(base.bundles) > 1 and not self.add_bundles:
            raise ValueError(
                f"Trials ask for {len(base.bundles)} bundles, and {type(self).__name__} can only grow a "
                "single one in place. Pass add_bundles=True."
            )
        step = self.increase_by or {
            name: amount for name, amount in base.bundles[-1].items() if name in ("CPU", "GPU") and amount
        }
        if not step:
            return None
        live = tune_controller.get_live_trials()
        total = tune_controller.cluster_resources()

        def steps_left_beside(requests: list[PlacementGroupFactory]) -> int:
            taken = [self.reserve_resources, *(request.required_resources for request in requests)]
            spare = {name: total.get(name, 0) - sum(part.get(name, 0) for part in taken) for name in step}
            return max(0, min(math.floor(spare[name] / step[name] + _ROUNDING) for name in step))

        spare_steps = steps_left_beside([scheduler.first_request(other) for other in live])
        share = self._share(spare_steps, trial, live, result, scheduler)
        free = steps_left_beside(
            [base, *(other.placement_group_factory for other in live if other is not trial)]
        )
        steps = min(share, free, self.increase_by_times if self.increase_by_times > 0 else free)
        bundles = [dict(bundle) for bundle in base.bundles]
        if self.add_bundles:
            bundles += [dict(step) for _ in range(steps)]
        elif steps:
            bundles[0].update(
                {name: bundles[0].get(name, 0) + steps * amount for name, amount in step.items()}
            )
        return PlacementGroupFactory(bundles, strategy=base.strategy)

    def _share(
        self,
        steps: int,
        trial: Trial,
        live: Sequence[Trial],
        result: dict[str, Any],
        scheduler: ResourceChangingScheduler,
    ) -> int:
        """How many of the spare steps are due to this trial. Older trials get the odd ones."""
        each, odd = divmod(steps, len(live))
        return each + (live.index(trial) < odd)


class DistributeResourcesToTopJob(DistributeResources):
    """Gives all that is spare to the trial with the best latest result, by its own metric or the run's."""

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(add_bundles, increase_by, increase_by_times, reserve_resources)
        if mode not in (None, "min", "max"):
            raise ValueError(f'DistributeResourcesToTopJob got mode={mode!r}. Use "min" or "max".')
        self.metric, self.mode = metric, mode

    def _share(
        self,
        steps: int,
        trial: Trial,
        live: Sequence[Trial],
        result: dict[str, Any],
        scheduler: ResourceChangingScheduler,
    ) -> int:
        metric, mode = self.metric or scheduler.metric, self.mode or scheduler.mode
        if metric is None or mode is None:
            raise ValueError(
                f"DistributeResourcesToTopJob has metric={metric!r} and mode={mode!r}. "
                "Give both, there or in TuneConfig."
            )

        def score(other: Trial) -> float:
            value = as_number(lookup(result if other is trial else other.last_result, metric))
            return -math.inf if value is None else value if mode == "max" else -value

        return steps if max(live, key=score) is trial else 0


def as_bundle(amounts: Mapping[str, float]) -> Bundle:
    """Takes "cpu" and "gpu" in either case, and drops zeros."""
    for name, amount in amounts.items():
        if not (isinstance(amount, Real) and 0 <= float(amount) < math.inf):
            raise ValueError(f"The amount of {name} is {amount!r}. Give a number of at least 0.")
    return {
        name.upper() if name in ("cpu", "gpu") else name: amount for name, amount in amounts.items() if amount
    }

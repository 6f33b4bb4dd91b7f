"""A scheduler that resizes running trials, and the built-in rules for sharing out spare CPUs and GPUs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trialhead._model.rebuildable import Rebuildable
from trialhead._model.resources import read_bundle
from trialhead._model.values import as_number, lookup
from trialhead.tune.execution.placement_groups import PlacementGroupFactory
from trialhead.tune.schedulers._scoring import explain
from trialhead.tune.schedulers.trial_scheduler import FIFOScheduler, TrialScheduler

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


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
        self.increase_by = None if increase_by is None else read_bundle(increase_by, "increase_by")
        self.reserve_resources = read_bundle(reserve_resources or {}, "reserve_resources")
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
        """Returns the resources that the trial should have now, or None for no change.

        Args:
            tune_controller: The run's controller.
            trial: The trial that has reported.
            result: What it reported.
            scheduler: The scheduler that asks.
        """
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
    """Gives all that is spare to the trial with the best latest result.

    Args:
        add_bundles: Whether a trial grows by more bundles, rather than within its one bundle.
        increase_by: The step by which it grows. Defaults to the CPUs and GPUs of its last bundle.
        increase_by_times: The most steps that a trial gets, or -1 for no limit.
        reserve_resources: What is never handed out.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
    """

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


Allocation = Callable[
    ["TuneController", "Trial", dict[str, Any], "ResourceChangingScheduler"],
    "PlacementGroupFactory | dict[str, float] | None",
]

_EVENLY = DistributeResources()


class ResourceChangingScheduler(TrialScheduler):
    """Wraps a scheduler, and may restart a trial from its checkpoint with other resources.

    Args:
        base_scheduler: Decides which trials go on. By default, all do.
        resources_allocation_function: Takes `(tune_controller, trial, result, scheduler)`, and returns the
            trial's new resources, or None for no change. The default is `DistributeResources()`.
    """

    def __init__(
        self,
        base_scheduler: TrialScheduler | None = None,
        resources_allocation_function: Allocation | None = _EVENLY,
    ) -> None:
        if base_scheduler is not None and not isinstance(base_scheduler, TrialScheduler):
            raise TypeError(
                f"base_scheduler is {base_scheduler!r}. Give a scheduler, such as ASHAScheduler()."
            )
        if resources_allocation_function is None:
            warnings.warn("Without a resources_allocation_function, no trial will be resized.", stacklevel=2)
        elif isinstance(resources_allocation_function, type) or not callable(resources_allocation_function):
            raise TypeError(
                f"resources_allocation_function is {resources_allocation_function!r}. Give a function, or "
                "an instance such as DistributeResources()."
            )
        self._base_scheduler = base_scheduler or FIFOScheduler()
        self._allocate = resources_allocation_function
        self._metric, self._mode = self._base_scheduler.metric, self._base_scheduler.mode
        self._first_requests: dict[str, PlacementGroupFactory] = {}

    @property
    def base_trial_resources(self) -> PlacementGroupFactory | None:
        """What the first trial asked for."""
        return next(iter(self._first_requests.values()), None)

    def first_request(self, trial: Trial) -> PlacementGroupFactory:
        """What `trial` asked for, before any change."""
        return self._first_requests[trial.trial_id]

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return super().set_search_properties(metric, mode, **spec) and (
            self._base_scheduler.set_search_properties(metric, mode, **spec)
        )

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        self._first_requests.setdefault(trial.trial_id, trial.placement_group_factory)
        self._base_scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        decision = self._base_scheduler.on_trial_result(tune_controller, trial, result)
        if decision != self.CONTINUE or self._allocate is None or tune_controller.replaying:
            return decision
        resources = self._allocate(tune_controller, trial, result, self)
        if isinstance(resources, dict):
            resources = PlacementGroupFactory([resources])
        if resources is None or resources == trial.placement_group_factory:
            return decision
        if not isinstance(resources, PlacementGroupFactory):
            raise TypeError(
                f"resources_allocation_function returned {resources!r}. Return a PlacementGroupFactory, "
                'a dict such as {"CPU": 2}, or None.'
            )
        before, after = trial.placement_group_factory.bundles, resources.bundles
        message = f"ResourceChangingScheduler changed its resources from {before} to {after}"
        explain(tune_controller, trial, "resize", message, before=before, after=after)
        tune_controller.resize_trial(trial, resources)
        return self.NOOP

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._base_scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self._base_scheduler.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._base_scheduler.on_trial_remove(tune_controller, trial)

    def on_idle(self, tune_controller: TuneController) -> None:
        self._base_scheduler.on_idle(tune_controller)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        return self._base_scheduler.choose_trial_to_run(tune_controller)

    def debug_string(self) -> str:
        return f"(ResourceChangingScheduler) {self._base_scheduler.debug_string()}"

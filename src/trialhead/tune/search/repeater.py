"""Runs each config several times, for objectives that are noisy."""

from __future__ import annotations

import math
from typing import Any

from trialhead._core.score import TRIAL_INDEX
from trialhead._model.checks import check_count
from trialhead._model.values import as_number
from trialhead.tune.search._space import copy_containers
from trialhead.tune.search._wrapper import SearcherWrapper
from trialhead.tune.search.searcher import Searcher

__all__ = ["TRIAL_INDEX", "Repeater"]


class _Group:
    def __init__(self, first_id: str, config: dict[str, Any]) -> None:
        self.first_id, self.config = first_id, config
        self.started = 0
        self.results: list[dict[str, Any] | None] = []


class Repeater(SearcherWrapper):
    """Runs each of a searcher's configs several times, and gives it the mean of their last results.

    Failed repeats and NaN values are left out of the mean. The run's best result is the best repeat of the
    config with the best mean.

    Args:
        searcher: The searcher that chooses the configs.
        repeat: How often each runs. Every repeat counts toward `num_samples`.
        set_index: Puts each repeat's number in its config, under `TRIAL_INDEX`.
    """

    _takes_several_objectives = False

    def __init__(self, searcher: Searcher, repeat: int = 1, set_index: bool = True) -> None:
        super().__init__(searcher)
        self.repeat = check_count("repeat", repeat)
        self.set_index = set_index
        self._filling: _Group | None = None
        self._group_of: dict[str, _Group] = {}

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        if spec.get("num_samples", -1) > 0:
            spec["num_samples"] = math.ceil(spec["num_samples"] / self.repeat)
        return super().set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._filling is None:
            suggestion = self.searcher.suggest(trial_id)
            if not isinstance(suggestion, dict):
                return suggestion
            self._filling = _Group(trial_id, suggestion)
        return self._join(self._filling, trial_id)

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        if self._filling is None:
            if self.set_index:
                config = {name: value for name, value in config.items() if name != TRIAL_INDEX}
            self.searcher.replay_suggestion(trial_id, config)
            self._filling = _Group(trial_id, config)
        self._join(self._filling, trial_id)

    def _join(self, group: _Group, trial_id: str) -> dict[str, Any]:
        config: dict[str, Any] = copy_containers(dict(group.config))
        if self.set_index:
            config[TRIAL_INDEX] = group.started
        self._group_of[trial_id] = group
        group.started += 1
        if group.started == self.repeat:
            self._filling = None
        return config

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        group = self._group_of.pop(trial_id, None)
        if group is None:
            return
        group.results.append(None if error else result or {})
        if len(group.results) == self.repeat:
            good = [result for result in group.results if result is not None]
            self.searcher.on_trial_complete(
                group.first_id, result=_mean(good) if good else None, error=not good
            )


def _mean(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Each number averaged over the results that have it. Other values are the latest."""
    merged = {key: value for result in results for key, value in result.items()}
    for key in merged:
        values = (as_number(result.get(key)) for result in results)
        numbers = [value for value in values if value is not None and not isinstance(value, bool)]
        if numbers:
            merged[key] = numbers[0] if len(set(numbers)) == 1 else sum(numbers) / len(numbers)
    return merged

"""Limits how many of a searcher's trials are live at once."""

from __future__ import annotations

from typing import Any

from trialhead._model.checks import check_count
from trialhead.tune.search._wrapper import SearcherWrapper
from trialhead.tune.search.searcher import Searcher


class ConcurrencyLimiter(SearcherWrapper):
    """Limits how many of a searcher's trials are live at once, so that it learns before it suggests more.

    Args:
        searcher: The searcher to limit.
        max_concurrent: The most live trials.
        batch: Runs trials in groups of that size. The searcher gets a group's results, and is asked for more,
            only once all of the group have ended.
    """

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        self.max_concurrent = check_count("max_concurrent", max_concurrent)
        self.batch = batch
        self.live_trials: set[str] = set()
        self._held: list[tuple[str, dict[str, Any] | None, bool]] = []
        self._limits_itself = searcher.set_max_concurrency(self.max_concurrent)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._held or (len(self.live_trials) >= self.max_concurrent and not self._limits_itself):
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self.live_trials.add(trial_id)
        return suggestion

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        self.searcher.replay_suggestion(trial_id, config)
        self.live_trials.add(trial_id)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_pause(self, trial_id: str) -> None:
        """Passes a pause on to a searcher that keeps the limit itself, as `TuneBOHB` does."""
        if hook := getattr(self.searcher, "on_pause", None):
            hook(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        """Passes the end of a pause on to such a searcher."""
        if hook := getattr(self.searcher, "on_unpause", None):
            hook(trial_id)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self.live_trials.discard(trial_id)
        self._held.append((trial_id, result, error))
        if self.batch and self.live_trials:
            return
        ended, self._held = self._held, []
        for ended_id, last_result, failed in ended:
            self.searcher.on_trial_complete(ended_id, result=last_result, error=failed)

"""Replays to a searcher only the part of a run's history that it has missed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trialhead.tune.search._wrapper import SearcherWrapper
from trialhead.tune.search.searcher import Searcher


class CatchUp:
    """A restore builds our wrappers anew, but the user's searcher inside may have been through the run.

    So each layer notes how many of the run's drivers it has heard. The note is on the searcher itself,
    because a used one may be pickled with the run's settings, and come back in another process.
    """

    def __init__(self, searcher: Searcher) -> None:
        self._layers = [searcher]
        while isinstance(searcher, SearcherWrapper):
            searcher = searcher.searcher
            self._layers.append(searcher)
        self._heard_before = [layer._drivers_heard for layer in self._layers]

    def tell(self, run_id: str, driver: int, call: Callable[[], object]) -> None:
        """Makes a call on the outermost layer, which stops short of the first that has heard it."""
        knowing = (at for at, heard in enumerate(self._heard_before) if heard.get(run_id, 0) >= driver)
        depth = next(knowing, None)
        if depth is None:
            call()
        elif depth > 0:
            wrapper = self._layers[depth - 1]
            assert isinstance(wrapper, SearcherWrapper)
            wrapper.searcher = _Deaf(wrapper.metric, wrapper.mode)
            try:
                call()
            finally:
                wrapper.searcher = self._layers[depth]
        self.mark(run_id, driver)

    def mark(self, run_id: str, driver: int) -> None:
        for layer in self._layers:
            if layer._drivers_heard.get(run_id, 0) < driver:
                layer._drivers_heard = {**layer._drivers_heard, run_id: driver}


class _Deaf(Searcher):
    def __init__(self, metric: Any, mode: Any) -> None:
        self._metric, self._mode = metric, mode

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        pass

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        pass

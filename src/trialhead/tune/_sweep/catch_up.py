"""Which of a run's plug-ins must hear an earlier driver's events on a restore.

Built-in ones are made anew, but a user's object may have been through the run, also inside a wrapper. So each
notes on itself how many of the run's drivers it has heard. That stays with it when it is pickled.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trialhead.tune.schedulers import FIFOScheduler, TrialScheduler
from trialhead.tune.search import Searcher
from trialhead.tune.search._wrapper import SearcherWrapper
from trialhead.tune.stopper import CombinedStopper, FunctionStopper, NoopStopper, Stopper


class CatchUp:
    """Gives each plug-in, or a stand-in if it has heard this driver. It then counts as having heard."""

    def __init__(self, run_id: str, driver: int) -> None:
        self._run_id, self._driver = run_id, driver
        self._stand_ins: list[tuple[object, str, object]] = []  # A wrapper, its field, and what goes there.

    @contextlib.contextmanager
    def inner_stand_ins(self) -> Iterator[None]:
        """A wrapper may be the user's, so it holds a stand-in only for the length of a call."""
        real = [(wrapper, field, getattr(wrapper, field)) for wrapper, field, _ in self._stand_ins]
        for swap in self._stand_ins:
            setattr(*swap)
        try:
            yield
        finally:
            for swap in real:
                setattr(*swap)

    def scheduler(self, scheduler: TrialScheduler) -> TrialScheduler:
        if self._had_heard(scheduler):
            return FIFOScheduler()
        base = getattr(scheduler, "_base_scheduler", None)
        if isinstance(base, TrialScheduler) and (told := self.scheduler(base)) is not base:
            self._stand_ins.append((scheduler, "_base_scheduler", told))
        return scheduler

    def searcher(self, searcher: Searcher) -> Searcher:
        if self._had_heard(searcher):
            return _NoopSearcher(searcher.metric, searcher.mode)
        if (
            isinstance(searcher, SearcherWrapper)
            and (told := self.searcher(searcher.searcher)) is not searcher.searcher
        ):
            self._stand_ins.append((searcher, "searcher", told))
        return searcher

    def stopper(self, stopper: Stopper, is_answer_used: bool = False) -> Stopper:
        if isinstance(stopper, FunctionStopper):  # It has no state, but a user's wrapper may count answers.
            return stopper if is_answer_used else NoopStopper()
        if self._had_heard(stopper):
            return NoopStopper()
        if isinstance(stopper, CombinedStopper) and (members := getattr(stopper, "_stoppers", ())):
            is_answer_used |= type(stopper) is not CombinedStopper
            told = tuple(self.stopper(member, is_answer_used) for member in members)
            self._stand_ins.append((stopper, "_stoppers", told))
        return stopper

    def _had_heard(self, plugin: object) -> bool:
        heard: dict[str, int] = vars(plugin).get("_drivers_heard", {})
        if heard.get(self._run_id, 0) >= self._driver:
            return True
        vars(plugin)["_drivers_heard"] = {**heard, self._run_id: self._driver}
        return False


class _NoopSearcher(Searcher):
    def __init__(self, metric: Any, mode: Any) -> None:
        self._metric, self._mode = metric, mode

    def replay_suggestion(self, trial_id: str, config: dict[str, Any]) -> None:
        pass

    def on_trial_complete(self, *arguments: Any, **keywords: Any) -> None:
        pass

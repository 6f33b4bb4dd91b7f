"""Asynchronous successive halving as published (Li et al., arXiv:1810.05934): pause, and promote later."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trialhead._model.units import count_of
from trialhead.tune.schedulers._rungs import rung_times
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


_Entry = tuple[float, int]  # The negated score and the trial's index, so that the best sorts first.


@dataclass
class _Rung:
    time: float
    entries: list[_Entry] = field(default_factory=list)
    waiting: dict[int, Trial] = field(default_factory=dict)


class PromotionASHAScheduler(ScoringScheduler):
    """Pauses a trial at a rung until it is among the best `1 / reduction_factor` that got there.

    Unlike `ASHAScheduler`, it also holds back the first trials to arrive, and can promote a trial that it
    once passed over. Trials must save checkpoints.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        max_t: The time at which every trial stops.
        grace_period: The first rung. No trial is paused earlier.
        reduction_factor: Each rung comes this many times later than the one before.
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._check_range("max_t", max_t, above=0, at_most=1e18)
        self._check_range("grace_period", grace_period, above=0, at_most=max_t)
        self._check_range("reduction_factor", reduction_factor, above=1)
        self._max_t, self._grace_period, self._reduction_factor = max_t, grace_period, reduction_factor
        self._rungs = [
            _Rung(time) for time in rung_times(grace_period, reduction_factor, max_t) if time < max_t
        ]
        self._rungs_reached: dict[int, int] = {}
        self._unstarted: dict[int, Trial] = {}
        self._under_way: dict[int, Trial] = {}
        self._one_has_finished = False

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self._unstarted[trial.index] = trial

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        if (reading := self._read(result)) is None:
            return self.CONTINUE
        time, score = reading
        if time >= self._max_t:
            self.on_trial_complete(tune_controller, trial, result)
            explain(
                tune_controller, trial, "max_t", f"it reached ASHA's max_t={self._max_t}", max_t=self._max_t
            )
            return self.STOP
        reached = sum(rung.time <= time for rung in self._rungs)
        if reached <= self._rungs_reached.get(trial.index, 0):
            return self.CONTINUE
        rung = self._rungs[reached - 1]
        self._forget(trial)
        if not math.isfinite(score):
            message = f"ASHA stopped it at rung {rung.time:g}: its score was {self._written(score)}"
            explain(tune_controller, trial, "diverged", message, time=time)
            return self.STOP
        self._rungs_reached[trial.index] = reached
        self._arrive(rung, trial, score)
        if trial.index in self._under_way:
            return self.CONTINUE
        message = f"it waits at rung {rung.time:g} until it is in the best 1/{self._reduction_factor:g} there"
        explain(tune_controller, trial, "promotion", message, rung=rung.time, score=self._signed(score))
        return self.PAUSE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._one_has_finished = True
        self._forget(trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self._forget(trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._forget(trial)

    def on_idle(self, tune_controller: TuneController) -> None:
        """Promotes the best waiting trial if none has finished yet, and otherwise stops those that wait."""
        for rung in reversed(self._rungs):
            for place, (negated, index) in enumerate(rung.entries):
                if index not in rung.waiting:
                    continue
                if not self._one_has_finished:
                    self._promote(rung, index)
                    return
                trial, score, compared = rung.waiting.pop(index), self._signed(-negated), len(rung.entries)
                message = (
                    f"ASHA never promoted it from rung {rung.time:g}: score {score:g} was "
                    f"number {place + 1} of {count_of(compared, 'trial')} (grace_period={self._grace_period})"
                )
                facts = {"rung": rung.time, "score": score, "compared": compared - 1}
                explain(tune_controller, trial, "not-promoted", message, **facts)
                tune_controller.stop_trial(trial)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        promoted = [trial for trial in self._under_way.values() if trial.status in ("PENDING", "PAUSED")]
        if promoted:
            return max(promoted, key=lambda trial: self._rungs_reached[trial.index])
        return next(
            (trial for trial in self._unstarted.values() if trial.status in ("PENDING", "PAUSED")), None
        )

    def debug_string(self) -> str:
        rungs = (f"{len(rung.waiting)} of {len(rung.entries)} wait at {rung.time:g}" for rung in self._rungs)
        return "Using ASHA with promotion: " + ", ".join(rungs)

    def _arrive(self, rung: _Rung, trial: Trial, score: float) -> None:
        """An arrival brings at most one trial into the top: itself, or the one now in the last place."""
        entry = (-score, trial.index)
        place = bisect.bisect_left(rung.entries, entry)
        rung.entries.insert(place, entry)
        rung.waiting[trial.index] = trial
        if places := int(len(rung.entries) / self._reduction_factor):
            self._promote(rung, rung.entries[min(place, places - 1)][1])

    def _promote(self, rung: _Rung, index: int) -> None:
        if index in rung.waiting:
            self._under_way[index] = rung.waiting.pop(index)

    def _forget(self, trial: Trial) -> None:
        for trials in (self._unstarted, self._under_way, *(rung.waiting for rung in self._rungs)):
            trials.pop(trial.index, None)

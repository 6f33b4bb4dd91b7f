"""The median stopping rule of Google Vizier (Golovin et al., KDD 2017)."""

from __future__ import annotations

import bisect
import math
import statistics
from typing import TYPE_CHECKING, Any

from trialhead._model.units import count_of
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain, rankable

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


class _History:
    def __init__(self) -> None:
        self.reached = -math.inf
        self.best = -math.inf
        self.paused_at = -math.inf
        self.set_aside = False
        self._times: list[float] = []
        self._sums = [0.0]

    def add(self, time: float, score: float, counts_in_mean: bool) -> None:
        """A step that is reported again replaces the earlier report and those after it."""
        kept = bisect.bisect_left(self._times, time)
        del self._times[kept:], self._sums[kept + 1 :]
        self.reached, self.best = time, max(self.best, rankable(score))
        if counts_in_mean and math.isfinite(score):
            self._times.append(time)
            self._sums.append(self._sums[-1] + score)

    def mean_until(self, time: float) -> float | None:
        number = bisect.bisect_right(self._times, time)
        return self._sums[number] / number if number and self.reached >= time else None


class MedianStoppingRule(ScoringScheduler):
    """Stops a trial whose best score is worse than the median of the other trials' running means.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        grace_period: No trial is stopped earlier, and means start here.
        min_samples_required: How many other trials must have got as far. With fewer, a trial pauses
            for any that are waiting to run.
        min_time_slice: How long a trial runs before it pauses like that again.
        hard_stop: False pauses a poor trial instead, and lets it finish after the others.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._check_range("grace_period", grace_period, at_least=0)
        self._check_range("min_samples_required", min_samples_required, at_least=0)
        self._check_range("min_time_slice", min_time_slice, at_least=0)
        self._grace_period, self._min_samples = grace_period, max(1, min_samples_required)
        self._min_time_slice, self._hard_stop = min_time_slice, hard_stop
        self._histories: dict[str, _History] = {}

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self._histories[trial.trial_id] = _History()

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        history = self._histories[trial.trial_id]
        if history.set_aside or (time := self._record(history, result)) is None or time < self._grace_period:
            return self.CONTINUE
        peers = (other for other in self._histories.values() if other is not history)
        means = [mean for peer in peers if (mean := peer.mean_until(time)) is not None]
        if len(means) < self._min_samples:
            return self._wait_for_peers(tune_controller, trial, time, len(means))
        median = statistics.median(map(rankable, means))
        if not history.best < median:
            return self.CONTINUE
        history.set_aside = True
        score, cutoff = self._signed(history.best), self._signed(median)
        message = (
            f"the median rule {'stopped' if self._hard_stop else 'paused'} it at {self._time_attr} {time:g}: "
            f"its best score {score:g} was {self._worse} the median {cutoff:g} of "
            f"{count_of(len(means), 'other trial')} (grace_period={self._grace_period})"
        )
        facts = {"score": score, "cutoff": cutoff, "compared": len(means), "grace_period": self._grace_period}
        explain(tune_controller, trial, "median", message, time=time, **facts)
        return self.STOP if self._hard_stop else self.PAUSE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._record(self._histories[trial.trial_id], result)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        waiting = (
            trial for trial in tune_controller.get_live_trials() if trial.status in ("PENDING", "PAUSED")
        )
        return min(
            waiting,
            key=lambda trial: (self._histories[trial.trial_id].set_aside, trial.status == "PAUSED"),
            default=None,
        )

    def debug_string(self) -> str:
        stopped = sum(history.set_aside for history in self._histories.values())
        return f"Using MedianStoppingRule: num_stopped={stopped}."

    def _record(self, history: _History, result: dict[str, Any]) -> float | None:
        if (reading := self._read(result)) is None:
            return None
        time, score = reading
        history.add(time, score, counts_in_mean=time >= self._grace_period)
        return time

    def _wait_for_peers(self, controller: TuneController, trial: Trial, time: float, peers: int) -> str:
        history = self._histories[trial.trial_id]
        if time - history.paused_at <= self._min_time_slice:
            return self.CONTINUE
        if not any(other.status in ("PENDING", "PAUSED") for other in controller.get_live_trials()):
            return self.CONTINUE
        history.paused_at = time
        message = (
            f"it makes room, since the median rule has {count_of(peers, 'trial')} to compare it with "
            f"(min_samples_required={self._min_samples})"
        )
        explain(controller, trial, "yield", message, time=time, compared=peers)
        return self.PAUSE

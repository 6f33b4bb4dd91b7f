"""Early stopping that learns from the run how long trials last and how far early results can be trusted."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trialhead._model.units import count_of
from trialhead.tune.schedulers._forecast import Curve, LateGain
from trialhead.tune.schedulers._rungs import RunningQuantile
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain, rankable

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


_RUNG_SPACING = 4
_KEPT_AT_FIRST_RUNG, _KEPT_AT_LATER_RUNGS = 1 / 4, 1 / 3
_EARLIEST_STOP = 0.01  # Of a full run, so that reporting every batch doesn't mean judging by one batch.
_LATE_GAIN_MARGIN = 1.5
_STOPPED_BEFORE_FIRST_FINISH = 1 / 3  # Of the run's trials: most should be judged with evidence in hand.


@dataclass
class _Allowance:
    """A share of all training time for trials that lost a rung. It grows when one of them takes the lead."""

    least: float
    most: float
    decay: float
    expected_length: float  # As a fraction of a full run.
    share: float = field(init=False)
    spent: float = 0.0
    running: int = 0

    def __post_init__(self) -> None:
        self.share = self.least

    def has_room(self, total_time: float, horizon: float) -> bool:
        return self.spent + self.running * self.expected_length * horizon < self.share * total_time

    def grow(self) -> None:
        self.share = min(self.most, self.share * 3)

    def shrink(self) -> None:
        self.share = max(self.least, self.share * self.decay)


@dataclass
class _Loss:
    """The rung that a trial lost, and the cutoff that it missed there."""

    rung: float
    cutoff: float
    compared: int


@dataclass
class _Progress:
    curve: Curve = field(default_factory=Curve)
    next_rung: int = 0
    loss: _Loss | None = None
    allowance: _Allowance | None = None
    has_upset: bool = False  # Whether it took the lead after losing a rung.


class AutoScheduler(ScoringScheduler):
    """Stops trials early, with nothing to set. It never pauses, so it needs no checkpoints.

    The leading trial always goes on. Others stop when they rank low at a rung, or when even an optimistic
    forecast leaves them behind the leader. Some that rank low are spared, to test whether ranks mislead:
    *wildcards* go on while their forecast holds, and *audits* go on to the end. Each time that one of them
    takes the lead, more are spared.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        max_t: The time at which every trial stops. Needed only if nothing else ends your trials.
        grace_period: No trial is stopped earlier than this.

    Example:
        >>> config = tune.TuneConfig(metric="loss", mode="min", num_samples=50, scheduler="auto")
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float | None = None,
        grace_period: float = 0,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._max_t = math.inf if max_t is None else max_t
        self._check_range("max_t", self._max_t, above=0)
        self._check_range("grace_period", grace_period, at_least=0, at_most=self._max_t)
        self._first_rung = self._grace_period = grace_period
        self._rungs: dict[int, RunningQuantile] = {}
        self._wildcards = _Allowance(least=0.1, most=0.9, decay=0.9, expected_length=0.25)
        self._audits = _Allowance(least=0.1, most=0.5, decay=0.5, expected_length=1.0)
        self._progress: dict[str, _Progress] = {}
        self._best = -math.inf
        self._late_gain: LateGain | None = None  # Of the best trial that ran to its end.
        self._total_time = self._longest = self._longest_finished = 0.0
        self._planned_trials = math.inf
        self._num_trials = self._num_stopped = 0

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        planned = spec.get("total_num_samples") or spec.get("num_samples") or -1
        self._planned_trials = planned if planned > 0 else math.inf
        return super().set_search_properties(metric, mode, **spec)

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self._num_trials += 1

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        if (progress := self._record(trial, result)) is None:
            return self.CONTINUE
        if progress.curve.times[-1] >= self._max_t:
            self._finish(trial)
            explain(tune_controller, trial, "max_t", f"it reached max_t={self._max_t}", max_t=self._max_t)
            return self.STOP
        if self._goes_on(progress):
            return self.CONTINUE
        self._explain_stop(tune_controller, trial, progress)
        self._num_stopped += 1
        self._forget(trial)
        return self.STOP

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._record(trial, result)  # A result that ends a trial has not been shown to the scheduler.
        self._finish(trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self._forget(trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._forget(trial)

    def debug_string(self) -> str:
        return (
            f"Using AutoScheduler: num_stopped={self._num_stopped}, with up to {self._wildcards.share:.0%} "
            f"of the time for wildcards and {self._audits.share:.0%} for audits"
        )

    def _record(self, trial: Trial, result: dict[str, Any]) -> _Progress | None:
        """Take in a result. None if it holds nothing new, as when a retry repeats a step."""
        if (reading := self._read(result)) is None:
            return None
        time, score = reading[0], rankable(reading[1])
        progress = self._progress.get(trial.trial_id) or self._progress.setdefault(
            trial.trial_id, _Progress()
        )
        elapsed = time - (progress.curve.times[-1] if progress.curve.times else 0)
        if not 0 < elapsed < math.inf:
            return None
        progress.curve.add(time, score)
        self._total_time += elapsed
        self._longest = max(self._longest, time)
        if progress.allowance:
            progress.allowance.spent += elapsed
            if score > self._best and not progress.has_upset:
                progress.has_upset = True
                self._wildcards.grow()
                if progress.allowance is self._audits:
                    self._audits.grow()
        self._best = max(self._best, progress.curve.best)
        self._rank(progress, time)
        return progress

    def _rank(self, progress: _Progress, time: float) -> None:
        self._first_rung = self._first_rung or time
        if time < self._rung_time(progress.next_rung):
            return
        while time >= self._rung_time(progress.next_rung):
            progress.next_rung += 1
        rung = progress.next_rung - 1
        if rung not in self._rungs:
            self._rungs[rung] = RunningQuantile(1 - (_KEPT_AT_LATER_RUNGS if rung else _KEPT_AT_FIRST_RUNG))
        scores = self._rungs[rung]
        scores.add(progress.curve.best)
        cutoff = scores.value()
        if cutoff is not None and progress.curve.best < cutoff and not self._too_early(time):
            progress.loss = _Loss(self._rung_time(rung), cutoff, len(scores) - 1)
        elif not progress.allowance:
            progress.loss = None

    def _goes_on(self, progress: _Progress) -> bool:
        curve = progress.curve
        if curve.best >= self._best or self._too_early(curve.times[-1]):
            return True
        if progress.allowance is self._audits and not curve.diverged:
            return True
        if progress.loss is None:
            return not self._has_seen_an_end or self._forecast(curve) > self._best
        if self._forecast(curve) > self._best and (
            progress.allowance or self._spare(progress, self._wildcards)
        ):
            return True
        if not curve.diverged and self._spare(progress, self._audits):
            return True
        trials = max(self._planned_trials, self._num_trials)
        return not self._has_seen_an_end and self._num_stopped >= _STOPPED_BEFORE_FIRST_FINISH * trials

    def _spare(self, progress: _Progress, allowance: _Allowance) -> bool:
        horizon = self._horizon(progress.curve)
        # Wildcards may borrow against the first few full runs, so that evidence comes early.
        total_time = max(self._total_time, 3 * horizon) if allowance is self._wildcards else self._total_time
        if not allowance.has_room(total_time, horizon):
            return False
        if progress.allowance:
            progress.allowance.running -= 1
        progress.allowance, progress.has_upset = allowance, False
        allowance.running += 1
        return True

    def _forecast(self, curve: Curve) -> float:
        late_gain = self._late_gain.still_to_come(curve.times[-1]) if self._late_gain else 0.0
        if late_gain == math.inf:  # The best trial had reported no number by this time either.
            return math.inf
        return curve.extrapolate(self._horizon(curve)) + _LATE_GAIN_MARGIN * late_gain

    def _horizon(self, curve: Curve) -> float:
        """When this trial would end. Until some trial has ended, assume that the run is still young."""
        if self._has_seen_an_end:
            return min(self._max_t, max(self._longest_finished, 1.25 * curve.times[-1]))
        return min(self._max_t, _RUNG_SPACING * max(self._longest, self._rung_time(1)))

    @property
    def _has_seen_an_end(self) -> bool:
        """Whether a trial has finished. One that ended long before the others doesn't count."""
        return self._longest_finished >= self._longest / 2

    def _too_early(self, time: float) -> bool:
        return time < max(self._grace_period, _EARLIEST_STOP * self._longest)

    def _rung_time(self, rung: int) -> float:
        return self._first_rung * math.pow(_RUNG_SPACING, rung)

    def _finish(self, trial: Trial) -> None:
        progress = self._forget(trial)
        if progress is None or progress.curve.best == -math.inf:
            return
        self._longest_finished = max(self._longest_finished, progress.curve.times[-1])
        if self._late_gain is None or progress.curve.best > self._late_gain.final:
            self._late_gain = LateGain(progress.curve)

    def _forget(self, trial: Trial) -> _Progress | None:
        progress = self._progress.pop(trial.trial_id, None)
        if progress and progress.allowance:
            progress.allowance.running -= 1
            if not progress.has_upset:
                progress.allowance.shrink()
        return progress

    def _explain_stop(self, controller: TuneController, trial: Trial, progress: _Progress) -> None:
        curve, loss = progress.curve, progress.loss
        time, score, best = curve.times[-1], self._signed(curve.best), self._signed(self._best)
        opening = f"the auto scheduler stopped it at {self._time_attr} {time:g}"
        if curve.diverged:
            explain(
                controller, trial, "diverged", f"{opening}: {self._metric} was NaN or infinite", time=time
            )
        elif loss and not progress.allowance:
            cutoff = self._signed(loss.cutoff)
            message = (
                f"{opening}: its best score {score:g} was {self._worse} the cutoff {cutoff:g} "
                f"of {count_of(loss.compared, 'other trial')} at rung {loss.rung:g}"
            )
            facts = {"rung": loss.rung, "cutoff": cutoff, "compared": loss.compared}
            explain(controller, trial, "auto_rung", message, time=time, score=score, **facts)
        else:
            forecast, horizon = self._signed(self._forecast(curve)), self._horizon(curve)
            message = (
                f"{opening}: from {score:g}, an optimistic forecast reaches {forecast:g} by {horizon:g}, "
                f"and the best trial already has {best:g}"
            )
            facts = {"forecast": forecast, "horizon": horizon, "best": best}
            explain(controller, trial, "forecast", message, time=time, score=score, **facts)

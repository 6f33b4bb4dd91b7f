"""Early stopping that learns from the run how long trials last and how far early results can be trusted."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from operator import ge
from typing import TYPE_CHECKING, Any

from trialhead._core.pareto import Scores, beats
from trialhead._model.specs import Objective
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
_MOST_COMPARED = 500  # At a rung, under several objectives.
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
    """The rung that a trial lost: the cutoff that it missed there, or how many beat it in all objectives."""

    rung: float
    compared: int
    cutoff: float = math.nan
    beaten_by: int = 0


@dataclass
class _Progress:
    curves: list[Curve]  # One for each objective.
    latest: list[float]
    time: float = 0.0
    next_rung: int = 0
    loss: _Loss | None = None
    allowance: _Allowance | None = None
    has_upset: bool = False  # Whether it took the lead after losing a rung.

    @property
    def bests(self) -> Scores:
        return tuple([curve.best for curve in self.curves])

    @property
    def diverged(self) -> bool:
        return any(curve.diverged for curve in self.curves)


class AutoScheduler(ScoringScheduler):
    """Stops trials early, with nothing to set. It never pauses, so it needs no checkpoints.

    The leading trial always goes on. Others stop when they rank low at a rung, or when even an optimistic
    forecast leaves them behind the leader. Some that rank low are spared, to test whether ranks mislead:
    *wildcards* go on while their forecast holds, and *audits* go on to the end. Each time that one of them
    takes the lead, more are spared. Under several objectives, every trial that no other beats in all of them
    leads.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        max_t: The time at which every trial stops. Needed only if nothing else ends your trials.
        grace_period: No trial is stopped earlier than this.

    Example:
        >>> config = tune.TuneConfig(metric="loss", mode="min", num_samples=50, scheduler="auto")
    """

    _takes_several_objectives = True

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
        self._rivals: dict[int, deque[Scores]] = {}  # In place of those, under several objectives.
        self._wildcards = _Allowance(least=0.1, most=0.9, decay=0.9, expected_length=0.25)
        self._audits = _Allowance(least=0.1, most=0.5, decay=0.5, expected_length=1.0)
        self._progress: dict[str, _Progress] = {}
        self._front: list[Scores] = []  # The results that none has beaten. With one objective, the best.
        self._late_gains: dict[int, LateGain] = {}  # By objective, of the best trial that ran to its end.
        self._total_time = self._longest = self._longest_finished = 0.0
        self._planned_trials = math.inf
        self._num_trials = self._num_stopped = 0

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        planned = spec.get("total_num_samples") or spec.get("num_samples") or -1
        self._planned_trials = planned if planned > 0 else math.inf
        return super().set_search_properties(metric, mode, **spec)

    @property
    def _objectives(self) -> list[Objective]:
        metric: Any = self._metric
        mode: Any = self._mode
        return list(map(Objective, metric, mode)) if isinstance(mode, list) else [Objective(metric, mode)]

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        self._num_trials += 1

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        if (progress := self._record(trial, result)) is None:
            return self.CONTINUE
        if progress.time >= self._max_t:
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
        objectives, is_new = self._objectives, False
        if (progress := self._progress.get(trial.trial_id)) is None:
            progress = _Progress([Curve() for _ in objectives], [math.nan] * len(objectives))
            self._progress[trial.trial_id] = progress
        for at, objective in enumerate(objectives):  # A trial may report them in turns.
            if (value := self._number(result, objective.metric)) is not None:
                progress.latest[at], is_new = rankable(objective.signed(value)), True
        if not is_new or any(map(math.isnan, progress.latest)) or (time := self._time(result)) is None:
            return None
        if not 0 < (elapsed := time - progress.time) < math.inf:
            return None
        scores, progress.time = tuple(progress.latest), time
        if -math.inf in scores:  # A trial that has diverged is no better for being quick.
            scores = (-math.inf,) * len(scores)
        for curve, score in zip(progress.curves, scores, strict=True):
            curve.add(time, score)
        leads = self._would_lead(scores)
        self._total_time += elapsed
        self._longest = max(self._longest, time)
        if progress.allowance:
            progress.allowance.spent += elapsed
            if leads and not progress.has_upset:
                progress.has_upset = True
                self._wildcards.grow()
                if progress.allowance is self._audits:
                    self._audits.grow()
        if leads:
            self._front = [scores, *(it for it in self._front if not beats(scores, it))]
        self._rank(progress, time)
        return progress

    def _rank(self, progress: _Progress, time: float) -> None:
        self._first_rung = self._first_rung or time
        if time < self._rung_time(progress.next_rung):
            return
        while time >= self._rung_time(progress.next_rung):
            progress.next_rung += 1
        rung = progress.next_rung - 1
        if (loss := self._loss_at(rung, progress.bests)) and not self._too_early(time):
            progress.loss = loss
        elif not progress.allowance:
            progress.loss = None

    def _loss_at(self, rung: int, bests: Scores) -> _Loss | None:
        """Enters a trial at a rung."""
        kept = _KEPT_AT_LATER_RUNGS if rung else _KEPT_AT_FIRST_RUNG
        if len(bests) > 1:
            rivals = self._rivals.setdefault(rung, deque(maxlen=_MOST_COMPARED))
            loss = _Loss(self._rung_time(rung), len(rivals), beaten_by=sum(beats(it, bests) for it in rivals))
            rivals.append(bests)
            # Where the objectives are unrelated, this too keeps about that share of the trials.
            return loss if loss.beaten_by > kept ** len(bests) * loss.compared else None
        if rung not in self._rungs:
            self._rungs[rung] = RunningQuantile(1 - kept)
        scores = self._rungs[rung]
        scores.add(bests[0])
        if (cutoff := scores.value()) is not None and bests[0] < cutoff:
            return _Loss(self._rung_time(rung), len(scores) - 1, cutoff)
        return None

    def _would_lead(self, scores: Scores) -> bool:
        return -math.inf not in scores and self._match_for(scores) is None

    def _match_for(self, scores: Scores) -> Scores | None:
        """A result that is at least as good in every objective."""
        return next((it for it in self._front if all(map(ge, it, scores))), None)

    def _goes_on(self, progress: _Progress) -> bool:
        bests = progress.bests
        if self._match_for(bests) in (None, bests) or self._too_early(progress.time):
            return True
        if progress.allowance is self._audits and not progress.diverged:
            return True
        if progress.loss is None:
            return not self._has_seen_an_end or self._would_lead(self._forecast(progress))
        if self._would_lead(self._forecast(progress)) and (
            progress.allowance or self._spare(progress, self._wildcards)
        ):
            return True
        if not progress.diverged and self._spare(progress, self._audits):
            return True
        trials = max(self._planned_trials, self._num_trials)
        return not self._has_seen_an_end and self._num_stopped >= _STOPPED_BEFORE_FIRST_FINISH * trials

    def _spare(self, progress: _Progress, allowance: _Allowance) -> bool:
        horizon = self._horizon(progress.time)
        # Wildcards may borrow against the first few full runs, so that evidence comes early.
        total_time = max(self._total_time, 3 * horizon) if allowance is self._wildcards else self._total_time
        if not allowance.has_room(total_time, horizon):
            return False
        if progress.allowance:
            progress.allowance.running -= 1
        progress.allowance, progress.has_upset = allowance, False
        allowance.running += 1
        return True

    def _forecast(self, progress: _Progress) -> Scores:
        return tuple(self._forecast_of(it, self._late_gains.get(at)) for at, it in enumerate(progress.curves))

    def _forecast_of(self, curve: Curve, finished: LateGain | None) -> float:
        late_gain = finished.still_to_come(curve.times[-1]) if finished else 0.0
        if late_gain == math.inf:  # The best trial had reported no number by this time either.
            return math.inf
        return curve.extrapolate(self._horizon(curve.times[-1])) + _LATE_GAIN_MARGIN * late_gain

    def _horizon(self, time: float) -> float:
        """When a trial at this time would end. Until one has ended, assume that the run is still young."""
        if self._has_seen_an_end:
            return min(self._max_t, max(self._longest_finished, 1.25 * time))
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
        if progress is None or -math.inf in progress.bests:
            return
        self._longest_finished = max(self._longest_finished, progress.time)
        for at, curve in enumerate(progress.curves):
            if at not in self._late_gains or curve.best > self._late_gains[at].final:
                self._late_gains[at] = LateGain(curve)

    def _forget(self, trial: Trial) -> _Progress | None:
        progress = self._progress.pop(trial.trial_id, None)
        if progress and progress.allowance:
            progress.allowance.running -= 1
            if not progress.has_upset:
                progress.allowance.shrink()
        return progress

    def _explain_stop(self, controller: TuneController, trial: Trial, progress: _Progress) -> None:
        time, loss, forecasts = progress.time, progress.loss, self._forecast(progress)
        score, best = self._signed(progress.bests[0]), self._signed(self._front[0][0])
        opening = f"the auto scheduler stopped it at {self._time_attr} {time:g}"
        if progress.diverged:
            pairs = zip(self._objectives, progress.latest, strict=True)
            names = " or ".join(it.metric for it, latest in pairs if latest == -math.inf)
            explain(controller, trial, "diverged", f"{opening}: {names} was NaN or infinite", time=time)
        elif len(forecasts) > 1 and loss and not progress.allowance:
            message = (
                f"{opening}: with {self._in_words(progress.bests)} at best, {loss.beaten_by:,} of "
                f"{count_of(loss.compared, 'other trial')} beat it in every objective at rung {loss.rung:g}"
            )
            facts = {"rung": loss.rung, "beaten_by": loss.beaten_by, "compared": loss.compared}
            explain(controller, trial, "auto_rung", message, time=time, **facts)
        elif len(forecasts) > 1:
            horizon, match = self._horizon(time), self._match_for(forecasts)
            message = f"{opening}: an optimistic forecast reaches {self._in_words(forecasts)} by {horizon:g}"
            message += f", and another trial already has {self._in_words(match)}" if match else ""
            explain(controller, trial, "forecast", message, time=time, horizon=horizon)
        elif loss and not progress.allowance:
            cutoff = self._signed(loss.cutoff)
            message = (
                f"{opening}: its best score {score:g} was {self._worse} the cutoff {cutoff:g} "
                f"of {count_of(loss.compared, 'other trial')} at rung {loss.rung:g}"
            )
            facts = {"rung": loss.rung, "cutoff": cutoff, "compared": loss.compared}
            explain(controller, trial, "auto_rung", message, time=time, score=score, **facts)
        else:
            forecast, horizon = self._signed(forecasts[0]), self._horizon(time)
            message = (
                f"{opening}: from {score:g}, an optimistic forecast reaches {forecast:g} by {horizon:g}, "
                f"and the best trial already has {best:g}"
            )
            facts = {"forecast": forecast, "horizon": horizon, "best": best}
            explain(controller, trial, "forecast", message, time=time, score=score, **facts)

    def _in_words(self, scores: Scores) -> str:
        pairs = zip(self._objectives, scores, strict=True)
        return " and ".join(f"{it.metric} {it.signed(score):g}" for it, score in pairs)

"""Asynchronous successive halving (Li et al., arXiv:1810.05934), in the form that stops and never pauses."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trialhead._model.units import count_of
from trialhead.tune.schedulers._rungs import RunningQuantile, rung_times
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


class _Rung:
    def __init__(self, time: float, reduction_factor: float) -> None:
        self.time = time
        self.scores = RunningQuantile(1 - 1 / reduction_factor)


class AsyncHyperBandScheduler(ScoringScheduler):
    """Stops a trial at a rung unless it is in the best `1 / reduction_factor` of those that came before.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        max_t: The time at which every trial stops.
        grace_period: The first rung. No trial is stopped earlier.
        reduction_factor: Each rung comes this many times later than the one before.
        brackets: Trials are spread at random over this many sets of rungs, each starting one rung later.
        stop_last_trials: False lets the trials that reach `max_t` run on.

    Example:
        >>> scheduler = tune.schedulers.ASHAScheduler(max_t=100, grace_period=5, reduction_factor=3)
        >>> config = tune.TuneConfig(metric="loss", mode="min", num_samples=50, scheduler=scheduler)
    """

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._check_range("max_t", max_t, above=0, at_most=1e18)
        self._check_range("grace_period", grace_period, above=0, at_most=max_t)
        self._check_range("reduction_factor", reduction_factor, above=1)
        self._check_range("brackets", brackets, at_least=1, at_most=100)
        if brackets % 1:
            raise ValueError(f"{type(self).__name__} got brackets={brackets!r}. Use a whole number.")
        self._max_t, self._grace_period, self._reduction_factor = max_t, grace_period, reduction_factor
        self._stop_last_trials = stop_last_trials
        times = rung_times(grace_period, reduction_factor, max_t)
        self._brackets = [
            [_Rung(time, reduction_factor) for time in reversed(times[skipped:])]
            for skipped in range(int(brackets))
        ]
        self._judged_at: dict[str, list[_Rung]] = {}  # Kept until a trial can't come back.
        self._num_stopped = 0

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        if (reading := self._read(result)) is None:
            return self.CONTINUE
        time, score = reading
        if time >= self._max_t and self._stop_last_trials:
            explain(
                tune_controller, trial, "max_t", f"it reached ASHA's max_t={self._max_t}", max_t=self._max_t
            )
            self._judged_at.pop(trial.trial_id, None)
            return self.STOP
        if (rung := self._rung_due(trial, time)) is None:
            return self.CONTINUE
        cutoff, compared = rung.scores.value(), len(rung.scores)
        self._judged_at.setdefault(trial.trial_id, []).append(rung)
        if math.isfinite(score):
            rung.scores.add(score)
            if cutoff is None or score >= cutoff:
                return self.CONTINUE
        self._num_stopped += 1
        del self._judged_at[trial.trial_id]
        self._explain_stop(tune_controller, trial, rung.time, score, cutoff, compared)
        return self.STOP

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self._judged_at.pop(trial.trial_id, None)

    def debug_string(self) -> str:
        lines = [f"Using AsyncHyperBand: num_stopped={self._num_stopped}"]
        for rungs in self._brackets:
            cutoffs = (f"Iter {rung.time:g}: {self._as_metric(rung.scores.value())}" for rung in rungs)
            lines.append("Bracket: " + " | ".join(cutoffs))
        return "\n".join(lines)

    def _bracket_of(self, trial: Trial) -> list[_Rung]:
        if len(self._brackets) == 1:
            return self._brackets[0]
        weights = [math.exp(len(rungs) - len(self._brackets[0])) for rungs in self._brackets]
        return self._random("bracket", trial.index).choices(self._brackets, weights)[0]

    def _rung_due(self, trial: Trial, time: float) -> _Rung | None:
        judged = self._judged_at.get(trial.trial_id, ())
        for rung in self._bracket_of(trial):
            if rung.time <= time:
                if rung not in judged:
                    return rung
                if not self._stop_last_trials:
                    break
        return None

    def _as_metric(self, score: float | None) -> float | None:
        return None if score is None else self._signed(score)

    def _explain_stop(
        self,
        controller: TuneController,
        trial: Trial,
        rung: float,
        score: float,
        cutoff: float | None,
        compared: int,
    ) -> None:
        if cutoff is None or not math.isfinite(score):
            cause = f"its score was {self._written(score)}"
        else:
            cause = (
                f"score {self._signed(score):g} was {self._worse} the cutoff {self._signed(cutoff):g} "
                f"of {count_of(compared, 'earlier trial')}"
            )
        message = f"ASHA stopped it at rung {rung:g}: {cause} (grace_period={self._grace_period})"
        facts = {"rung": rung, "score": self._signed(score), "cutoff": self._as_metric(cutoff)}
        facts |= {"grace_period": self._grace_period, "max_t": self._max_t}
        facts |= {"reduction_factor": self._reduction_factor, "compared": compared}
        explain(controller, trial, "rung", message, **facts)


ASHAScheduler = AsyncHyperBandScheduler

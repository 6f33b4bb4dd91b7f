"""HyperBand (Li et al., arXiv:1603.06560): brackets of trials that are halved in step."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trialhead._model.units import count_of
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain, rankable

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


_ROUNDING = 1e-9


@dataclass
class _Member:
    time: float = 0.0
    score: float = -math.inf
    waiting: bool = False


@dataclass
class Bracket:
    size: int  # How many trials this stage is planned for, whether or not that many came.
    milestone: int
    halvings_left: int
    members: dict[str, _Member] = field(default_factory=dict)


class HyperBandScheduler(ScoringScheduler):
    """Pauses a bracket's trials at a milestone, and resumes the best of them once all are there.

    Trials must save checkpoints, or they start over at each milestone.

    Args:
        time_attr: The result key that measures progress.
        metric: The result key to compare. Defaults to the run's.
        mode: "min" or "max". Defaults to the run's.
        max_t: The longest that a trial runs. It also sets the number and size of the brackets.
        reduction_factor: Each halving keeps one trial in this many, for this many times as long.
        stop_last_trials: False lets the trials that survive the last halving run on.
    """

    _widest_bracket_first = False

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._check_range("max_t", max_t, at_least=1, at_most=1e18)
        self._check_range("reduction_factor", reduction_factor, above=1)
        self._max_t, self._reduction_factor = max_t, reduction_factor
        self._stop_last_trials = stop_last_trials
        stages = round(math.log(max_t, reduction_factor)) + 1
        plans = [
            (
                math.ceil(stages * reduction_factor**halvings / (halvings + 1) - _ROUNDING),
                int(max_t / reduction_factor**halvings + _ROUNDING),
                halvings,
            )
            for halvings in range(stages)
        ]
        self._plans = [(size, milestone, halvings) for size, milestone, halvings in plans if milestone > 0]
        if self._widest_bracket_first:
            self._plans.reverse()
        self._brackets: list[Bracket] = []
        self._places_left = 0
        self._bracket_of: dict[str, Bracket] = {}
        self._num_stopped = 0

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        if not self._places_left:
            self._brackets.append(Bracket(*self._plans[len(self._brackets) % len(self._plans)]))
            self._places_left = self._brackets[-1].size
        self._places_left -= 1
        self._brackets[-1].members[trial.trial_id] = _Member()
        self._bracket_of[trial.trial_id] = self._brackets[-1]

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        bracket = self._bracket_of.get(trial.trial_id)
        if bracket is None:  # The driver died between a halving and the record of this trial's stop.
            explain(tune_controller, trial, "halving", "HyperBand had dropped it before the run was restored")
            return self.STOP
        if (reading := self._read(result)) is None:
            return self.CONTINUE
        member = bracket.members[trial.trial_id]
        member.time, member.score = reading
        if not self._at_milestone(bracket, member):
            return self.CONTINUE
        self._on_milestone(result, bracket.milestone)
        if not bracket.halvings_left:
            self._drop_survivor(tune_controller, bracket, trial, reporting=trial)
            return self.STOP
        if self._may_halve(bracket):
            self._halve_while_all_wait(tune_controller, bracket, reporting=trial)
        if trial.trial_id not in bracket.members:
            return self.STOP
        if not self._at_milestone(bracket, member):
            return self.CONTINUE
        member.waiting = True
        self._on_wait(tune_controller, trial.trial_id, waiting=True)
        message = f"it waits at HyperBand's milestone {bracket.milestone} for the rest of its bracket"
        explain(tune_controller, trial, "milestone", message, milestone=bracket.milestone)
        return self.PAUSE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        if (bracket := self._bracket_of.pop(trial.trial_id, None)) is not None:
            del bracket.members[trial.trial_id]
            if self._may_halve(bracket):
                self._halve_while_all_wait(tune_controller, bracket)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        for trial in tune_controller.get_live_trials():
            if trial.status == "PENDING":
                return trial
            bracket = self._bracket_of.get(trial.trial_id)
            if trial.status == "PAUSED" and bracket and not bracket.members[trial.trial_id].waiting:
                return trial
        return None

    def debug_string(self) -> str:
        lines = [f"Using HyperBand: num_stopped={self._num_stopped} total_brackets={len(self._brackets)}"]
        lines += [
            f"  Bracket of up to {bracket.size} at milestone {bracket.milestone}: {len(bracket.members)} live"
            for bracket in self._brackets
            if bracket.members
        ]
        return "\n".join(lines)

    def _may_halve(self, bracket: Bracket) -> bool:
        return True

    def _on_milestone(self, result: dict[str, Any], milestone: int) -> None:
        """For subclasses: this result is the one that reached the milestone."""

    def _on_wait(self, controller: TuneController, trial_id: str, waiting: bool) -> None:
        """For subclasses: a trial begins or ends its wait at a milestone."""

    def _at_milestone(self, bracket: Bracket, member: _Member) -> bool:
        return member.time >= bracket.milestone and (bracket.halvings_left > 0 or self._stop_last_trials)

    def _halve_while_all_wait(
        self, controller: TuneController, bracket: Bracket, reporting: Trial | None = None
    ) -> None:
        """Loops, since trials that report in coarse steps may already be past the next milestone."""
        members = bracket.members
        while (
            bracket.halvings_left and members and all(m.time >= bracket.milestone for m in members.values())
        ):
            live = {trial.trial_id: trial for trial in controller.get_live_trials()}
            self._halve(controller, bracket, live, reporting)
            for trial_id, member in list(members.items()):
                if self._at_milestone(bracket, member) and not bracket.halvings_left:
                    self._drop_survivor(controller, bracket, live.get(trial_id) or trial_id, reporting)
                elif member.waiting and not self._at_milestone(bracket, member):
                    member.waiting = False
                    self._on_wait(controller, trial_id, waiting=False)

    def _halve(
        self, controller: TuneController, bracket: Bracket, live: dict[str, Trial], reporting: Trial | None
    ) -> None:
        bracket.size = kept = math.ceil(bracket.size / self._reduction_factor - _ROUNDING)
        worst_first = sorted(bracket.members.items(), key=lambda item: rankable(item[1].score))
        for trial_id, member in worst_first[:-kept]:
            score, cutoff = self._signed(member.score), self._signed(worst_first[-kept][1].score)
            message = (
                f"HyperBand stopped it at milestone {bracket.milestone}: score {score:g} was not "
                f"among the best {kept} of {count_of(len(worst_first), 'trial')} (cutoff {cutoff:g})"
            )
            compared = len(worst_first) - 1
            facts = {"rung": bracket.milestone, "score": score, "cutoff": cutoff, "compared": compared}
            self._drop(controller, live.get(trial_id) or trial_id, reporting, "halving", message, **facts)
        bracket.halvings_left -= 1
        bracket.milestone = int(min(bracket.milestone * self._reduction_factor, self._max_t) + _ROUNDING)

    def _drop_survivor(
        self, controller: TuneController, bracket: Bracket, trial: Trial | str, reporting: Trial | None
    ) -> None:
        message = f"it reached its bracket's last milestone, {bracket.milestone} (max_t={self._max_t})"
        self._drop(controller, trial, reporting, "max_t", message, max_t=self._max_t)

    def _drop(
        self,
        controller: TuneController,
        trial: Trial | str,
        reporting: Trial | None,
        kind: str,
        message: str,
        **facts: Any,
    ) -> None:
        """`trial` is only an id if it has ended already, as it may have while a restore replays."""
        trial_id = trial if isinstance(trial, str) else trial.trial_id
        del self._bracket_of.pop(trial_id).members[trial_id]
        self._num_stopped += 1
        if not isinstance(trial, str):
            explain(controller, trial, kind, message, **facts)
            if trial is not reporting:
                controller.stop_trial(trial)

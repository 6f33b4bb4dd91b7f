"""What PBT and PB2 share: trials take turns, and the worst go on from copies of the best."""

from __future__ import annotations

import json
import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trialhead._model.secrets import hide_secrets
from trialhead._model.units import count_of
from trialhead.tune.schedulers._scoring import ScoringScheduler, explain
from trialhead.tune.search._resolve import seeded_globals
from trialhead.tune.search._space import copy_containers

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController

Config = dict[str, Any]


@dataclass
class _Exploit:
    """One line of the logs."""

    tag: str
    donor_tag: str
    iteration: int
    donor_iteration: int
    donor_config: Config
    config: Config | None  # A restore doesn't explore again, and reads this from the trial later.

    def line(self) -> str:
        return json.dumps(hide_secrets(list(vars(self).values())), default=_plain)


@dataclass
class Member:
    """What the scheduler knows of one live trial."""

    turn_time: float = 0.0
    turns: int = 0
    score: float = math.nan  # At its last turn.
    diverged: bool = False  # Its last result was NaN or infinite, and so its newest checkpoint may be.
    iteration: int = 0
    saved_iteration: int | None = None  # None unless it has a checkpoint from its last turn or later.
    reported_checkpoint: int | None = None  # The iteration of the last one that a function handed in.
    waiting: bool = False
    lineage: list[_Exploit] = field(default_factory=list)

    def note_save(self) -> None:
        """A class saves when asked. A function has only the checkpoints that it reported."""
        self.saved_iteration = self.reported_checkpoint or self.iteration


class PopulationScheduler(ScoringScheduler):
    """A subclass says how to fill in a first config, and how to explore from a donor's."""

    _name = "PBT"

    def __init__(
        self,
        time_attr: str,
        metric: str | None,
        mode: str | None,
        *,
        perturbation_interval: float,
        burn_in_period: float,
        quantile_fraction: float,
        custom_explore_fn: Callable[[Config], Config] | None,
        log_config: bool,
        require_attrs: bool,
        synch: bool,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        self._check_range("perturbation_interval", perturbation_interval, above=0)
        self._check_range("burn_in_period", burn_in_period, at_least=0)
        self._check_range("quantile_fraction", quantile_fraction, at_least=0, at_most=0.5)
        if custom_explore_fn is not None and not callable(custom_explore_fn):
            raise ValueError(
                f"custom_explore_fn is {custom_explore_fn!r}. Give a function from config to config."
            )
        self._interval, self._burn_in_period = perturbation_interval, burn_in_period
        self._quantile_fraction, self._custom_explore_fn = quantile_fraction, custom_explore_fn
        self._log_config, self._require_attrs, self._synch = log_config, require_attrs, synch
        self._members: dict[str, Member] = {}
        self._num_checkpoints = self._num_perturbations = 0

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        searcher = getattr(getattr(tune_controller, "search_alg", None), "searcher", None)
        if searcher is not None:
            raise ValueError(
                f"{type(self).__name__} changes configs as trials run, so {type(searcher).__name__} would "
                "learn from the wrong ones. Leave search_alg out."
            )
        self._members[trial.trial_id] = Member()
        rng = self._random("fill", trial.index)
        with seeded_globals(str(rng.random())):
            self._fill(trial.config, rng)

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        member = self._members[trial.trial_id]
        member.iteration = result.get("training_iteration", member.iteration)
        has_checkpoint = bool(result.get("checkpoint_dir_name"))
        if has_checkpoint:
            member.saved_iteration = member.reported_checkpoint = member.iteration
        if (reading := self._read(result)) is None:
            self._complain_of_missing_key(result)
            return self.CONTINUE
        time, score = reading
        member.diverged = not math.isfinite(score)
        if time < self._burn_in_period or time - member.turn_time < self._interval:
            return self.CONTINUE
        member.turn_time, member.score, member.turns = time, score, member.turns + 1
        member.saved_iteration = member.iteration if has_checkpoint else None
        self._on_turn(trial, time, score)
        if self._synch:
            return self._wait_for_all(tune_controller, trial)
        return self._take_turn(tune_controller, trial)

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        self._members.pop(trial.trial_id, None)
        self._settle_if_all_wait(tune_controller)

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        ready = (
            trial
            for trial in self._population(tune_controller)
            if trial.status == "PENDING"
            or (trial.status == "PAUSED" and not self._members[trial.trial_id].waiting)
        )
        return min(ready, key=lambda trial: self._members[trial.trial_id].turn_time, default=None)

    def debug_string(self) -> str:
        return (
            f"{type(self).__name__}: {self._num_checkpoints} checkpoints, {self._num_perturbations} perturbs"
        )

    def _fill(self, config: Config, rng: random.Random) -> None:
        """Draw the keys that are explored but absent."""
        raise NotImplementedError

    def _explore(self, controller: TuneController, trial: Trial, donor: Trial, rng: random.Random) -> Config:
        raise NotImplementedError

    def _on_turn(self, trial: Trial, time: float, score: float) -> None:
        """For subclasses: a trial has ended an interval with this score."""

    def _on_clone(self, trial: Trial, donor: Trial) -> None:
        """For subclasses: a trial was replaced with a copy of the donor."""

    def _population(self, controller: TuneController) -> list[Trial]:
        return [trial for trial in controller.get_live_trials() if trial.trial_id in self._members]

    def _tails(self, controller: TuneController) -> tuple[list[Trial], list[Trial]]:
        """The worst trials and the best. All that diverged are among the worst, however many they are."""
        members = {trial: self._members[trial.trial_id] for trial in self._population(controller)}
        scores = {trial: math.nan if it.diverged else it.score for trial, it in members.items() if it.turns}
        diverged = [trial for trial in scores if not math.isfinite(scores[trial])]
        sound = sorted((trial for trial in scores if math.isfinite(scores[trial])), key=scores.__getitem__)
        size = min(math.ceil(len(scores) * self._quantile_fraction), len(scores) // 2)
        if not size or not sound:
            return [], []
        return diverged + sound[: max(size - len(diverged), 0)], sound[-size:]

    def _take_turn(self, controller: TuneController, trial: Trial) -> str:
        member = self._members[trial.trial_id]
        worst, best = self._tails(controller)
        if trial in worst and self._exploit(controller, trial, best):
            return self.NOOP
        self._num_checkpoints += trial in best
        if any(other.status in ("PENDING", "PAUSED") for other in controller.get_live_trials()):
            member.note_save()
            explain(
                controller, trial, "yield", f"it makes room at its {self._name} turn for trials that wait"
            )
            return self.PAUSE
        if trial in best:
            member.note_save()
            controller.save_trial(trial)
        return self.CONTINUE

    def _wait_for_all(self, controller: TuneController, trial: Trial) -> str:
        member = self._members[trial.trial_id]
        member.waiting = True
        member.note_save()
        message = f"it waits for the whole population to reach this {self._name} turn"
        explain(controller, trial, "milestone", message)
        controller.pause_trial(trial, should_checkpoint=True)
        self._settle_if_all_wait(controller)
        return self.NOOP

    def _settle_if_all_wait(self, controller: TuneController) -> None:
        if not all(member.waiting for member in self._members.values()):
            return
        worst, best = self._tails(controller)
        self._num_checkpoints += len(best)
        for trial in worst:
            self._exploit(controller, trial, best)
        for member in self._members.values():
            member.waiting = False

    def _exploit(self, controller: TuneController, trial: Trial, best: list[Trial]) -> bool:
        member = self._members[trial.trial_id]
        rng = self._random("exploit", trial.index, member.turns)
        donor = rng.choice(best)
        source = self._members[donor.trial_id]
        if source.saved_iteration is None:
            return False
        config = None if controller.replaying else self._new_config(controller, trial, donor, rng)
        score, donor_score = self._signed(member.score), self._signed(source.score)
        cause = f"{score:g} was among the worst {count_of(len(best), 'trial')}"
        message = (
            f"{self._name} replaced it with a copy of trial {donor.trial_id}: its score "
            f"{f'was {self._written(member.score)}' if member.diverged else cause}, "
            f"and the donor's was {donor_score:g}"
        )
        explain(
            controller, trial, "exploit", message, donor=donor.trial_id, score=score, donor_score=donor_score
        )
        if not controller.clone_trial(trial, donor, trial.config if config is None else config):
            return False
        self._num_perturbations += 1
        if self._log_config:
            self._log(controller, trial, donor, source.saved_iteration, config)
        member.turn_time, member.iteration = source.turn_time, source.saved_iteration
        member.saved_iteration, member.reported_checkpoint = None, source.reported_checkpoint
        self._on_clone(trial, donor)
        return True

    def _new_config(
        self, controller: TuneController, trial: Trial, donor: Trial, rng: random.Random
    ) -> Config:
        with seeded_globals(str(rng.random())):  # Users' functions draw from the global generators.
            config = self._explore(controller, trial, donor, rng)
            if self._custom_explore_fn is not None:
                config = self._custom_explore_fn(config)
        if not isinstance(config, dict):
            raise TypeError(
                f"custom_explore_fn returned {hide_secrets(config)!r}. End it with `return config`."
            )
        return config

    def _log(
        self,
        controller: TuneController,
        trial: Trial,
        donor: Trial,
        donor_iteration: int,
        config: Config | None,
    ) -> None:
        """Logs the change. A trial's policy file follows its weights, so it inherits the donor's."""
        member, inherited = self._members[trial.trial_id], self._members[donor.trial_id].lineage
        donor_config = copy_containers(dict(donor.config))
        if inherited and inherited[-1].config is None:
            inherited[-1].config = donor_config
        tags = trial.experiment_tag, donor.experiment_tag
        exploit = _Exploit(*tags, member.iteration, donor_iteration, donor_config, config)
        member.lineage = [*inherited, exploit]
        if not controller.replaying:
            controller.append_line("pbt_global.txt", exploit.line())
            policy = "".join(f"{step.line()}\n" for step in member.lineage)
            controller.write_file(f"pbt_policy_{trial.trial_id}.txt", policy)

    def _warn_of_missing_time(self, result: dict[str, Any]) -> None:
        """`_complain_of_missing_key` covers it."""

    def _complain_of_missing_key(self, result: dict[str, Any]) -> None:
        missing = self._time_attr if result.get(self._time_attr) is None else self._metric
        text = (
            f"{type(self).__name__} needs {missing!r} in each result, but got {', '.join(map(str, result))}."
        )
        if self._require_attrs:
            raise RuntimeError(
                f"{text} Report it every time, or pass require_attrs=False to skip such results."
            )
        warnings.warn(f"{text} Such results are skipped.", stacklevel=1)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)

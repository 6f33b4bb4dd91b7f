"""A run's trials and their results, as `tune.run` returns them."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trialhead._checkpoints import Checkpoint as BaseCheckpoint
from trialhead._core.rows import last_result_of
from trialhead._core.state import Job
from trialhead._history import History, frames, open_run
from trialhead._model.errors import NotARunError
from trialhead._model.values import flatten
from trialhead._result import Result
from trialhead.tune.checkpoint import Checkpoint
from trialhead.tune.experiment.trial import Trial
from trialhead.tune.result_grid import ResultGrid

if TYPE_CHECKING:
    from pandas import DataFrame


def open_sweep(path: str | os.PathLike[str], filesystem: Any, trust: bool = False) -> History:
    try:
        return open_run(path, filesystem, trust=trust)
    except NotARunError as not_ours:
        from trialhead._history.ray_import.view import open_ray_folder, without_guessed_mode

        return without_guessed_mode(open_ray_folder(path, not_ours, filesystem))


def _best_of_others(
    trials: Sequence[Any], metric: Any, mode: Any, scope: str, only_finite: bool
) -> Trial | None:
    """For FLAML, whose subclass holds trials that it ran itself, and no run."""
    if not metric or mode not in ("min", "max"):
        raise ValueError(f"metric is {metric!r} and mode is {mode!r}. Give a metric, and 'min' or 'max'.")
    summary = mode if scope == "all" else scope
    scores = [(it.metric_analysis[metric][summary], it) for it in trials if metric in it.metric_analysis]
    ranked = [
        (score, it) for score, it in scores if math.isfinite(score) or (score == score and not only_finite)
    ]
    return (min if mode == "min" else max)(ranked, key=lambda pair: pair[0])[1] if ranked else None


class ExperimentAnalysis:
    """A run's trials and results under the names that `tune.run` gives them. `ResultGrid` has the newer ones.

    Args:
        experiment_checkpoint_path: The run's folder or URI, which is `storage_path/name`.
        storage_filesystem: A PyArrow filesystem on which to find that path.
        trials: Only these trials of the run. By default, all.
        default_metric: What to rank by. By default, the run's metric.
        default_mode: "min" or "max". By default, the run's mode.
        trust: Whether to unpickle stored objects, such as a class in a config, which can run any code.
            Otherwise each is a stand-in that prints as it did.
    """

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str],
        *,
        storage_filesystem: Any = None,
        trials: Sequence[Trial] | None = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
        trust: bool = False,
    ) -> None:
        run = open_sweep(experiment_checkpoint_path, storage_filesystem, trust)
        self._show(run, default_metric, default_mode)
        if trials is not None:
            self.trials = list(trials)

    @classmethod
    def _of(
        cls, run: History, default_metric: str | None = None, default_mode: str | None = None
    ) -> ExperimentAnalysis:
        analysis = cls.__new__(cls)
        analysis._show(run, default_metric, default_mode)
        return analysis

    def _show(self, run: History, metric: str | None, mode: str | None) -> None:
        grid = ResultGrid._of(run, (), metric, mode)
        self._run, self.default_metric, self.default_mode = run, grid._metric, grid._mode
        # The best trial is the same object before `trials` is read and after.
        self._made: dict[str, Trial] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_made" in state:
            vars(self).update(state)
        else:  # Pickled in format 1.
            self._show(state["_run"], state["default_metric"], state["default_mode"])
            if "trials" in state:
                wanted = {vars(trial)["_job"].fields[0] for trial in state["trials"]}
                self.trials = [trial for trial in self.trials if trial.trial_id in wanted]

    def _grid(self) -> ResultGrid:
        """Made anew each time, since `trials` and the defaults may be assigned to."""
        indexes = self._run.jobs().indexes
        if "trials" in vars(self):
            indexes = [self._index_of(trial) for trial in self.trials]
        return ResultGrid._of(self._run, indexes, self.default_metric, self.default_mode)

    def _empty_grid(self) -> ResultGrid:
        """For questions that don't depend on the trials."""
        return ResultGrid._of(self._run, (), self.default_metric, self.default_mode)

    def _index_of(self, trial: Trial) -> int:
        if (index := self._run.catalog.index_of.get(trial.trial_id)) is None:
            raise ValueError(f"{trial} is not a trial of {self._run.address}. Leave it out of `trials`.")
        return index

    @cached_property
    def trials(self) -> list[Trial]:
        """All trials, in the order in which they were made."""
        return [self._trial_of(job) for job in self._run.jobs()]

    def _trial_of(self, job: Job) -> Trial:
        if "trials" in vars(self):
            return next(trial for trial in self.trials if trial.trial_id == job.id)
        return self._made.setdefault(job.id, Trial(self._run, job))

    @property
    def experiment_path(self) -> str:
        """The run's folder."""
        return self._empty_grid().experiment_path

    @property
    def best_trial(self) -> Trial | None:
        """The best trial by the default metric and mode, or None."""
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any] | None:
        """The config of `best_trial`, or None."""
        return self.get_best_config()

    @property
    def best_checkpoint(self) -> BaseCheckpoint | None:
        """The best kept checkpoint of `best_trial`."""
        return self.get_best_checkpoint(self._require_best())

    @property
    def best_result(self) -> dict[str, Any]:
        """The last result of `best_trial`."""
        return self._require_best().last_result

    @property
    def best_result_df(self) -> DataFrame:
        """`best_result` as a dataframe of one row."""
        return self._last_results([self._require_best()])

    @property
    def best_dataframe(self) -> DataFrame:
        """All reports of `best_trial`."""
        return frames.history((best := self._require_best())._run, best._job)

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """Each trial's last result, by trial id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> DataFrame:
        """Each trial's last result, indexed by trial id."""
        return self._last_results(self.trials)

    @cached_property
    def trial_dataframes(self) -> dict[str, DataFrame]:
        """Each trial's reports, by trial id."""
        return {trial.trial_id: frames.history(trial._run, trial._job) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> DataFrame:
        """Returns one row for each trial: its last report, or its best if an argument is given.

        Args:
            metric: What to rank by. By default, `default_metric`.
            mode: "min" or "max". By default, `default_mode`.
        """
        return self._grid().get_dataframe(metric, mode)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """Returns the trial that `ResultGrid.get_best_result` picks, or None if none can be ranked.

        Args:
            metric: What to rank by. By default, `default_metric`.
            mode: "min" or "max". By default, `default_mode`.
            scope: What stands for a trial, as in `ResultGrid.get_best_result`.
            filter_nan_and_inf: If False, infinity counts as a number, and NaN wins where there is no other.
        """
        if not hasattr(self, "_run"):
            ranked = metric or self.default_metric, mode or self.default_mode
            return _best_of_others(self.trials, *ranked, scope, filter_nan_and_inf)
        best = self._grid()._best_job(metric, mode, scope, filter_nan_and_inf)
        return None if best is None else self._trial_of(best)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        """Returns the config of the best trial, or None if none can be ranked.

        Args:
            metric: What to rank by. By default, `default_metric`.
            mode: "min" or "max". By default, `default_mode`.
            scope: What stands for a trial, as in `ResultGrid.get_best_result`.
        """
        best = self.get_best_trial(metric, mode, scope)
        return None if best is None else self._config_of(best)

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> BaseCheckpoint | None:
        """Returns a trial's best kept checkpoint, or None if none has a number for the metric.

        Args:
            trial: One of `trials`.
            metric: What to rank by. By default, `default_metric`.
            mode: "min" or "max". By default, `default_mode`.
        """
        objective = self._empty_grid()._objective(metric or self.default_metric or "training_iteration", mode)
        try:
            return self._result_of(trial).get_best_checkpoint(objective.metric, objective.mode)
        except RuntimeError:
            return None

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> BaseCheckpoint | None:
        """Returns a trial's latest checkpoint, or None.

        Args:
            trial: One of `trials`. By default, the best by `metric` and `mode`.
            metric: What to rank the trials by.
            mode: "min" or "max".
        """
        trial = trial or self.get_best_trial(metric, mode)
        return None if trial is None else self._result_of(trial).checkpoint

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        """Returns the configs, by trial id.

        Args:
            prefix: Whether to flatten them, with keys like "config/lr".
        """
        configs = {trial.trial_id: self._config_of(trial) or {} for trial in self.trials}
        delimiter = self._run.state.spec.delimiter if hasattr(self, "_run") else "/"
        return {key: flatten({"config": it}, delimiter) if prefix else it for key, it in configs.items()}

    def _config_of(self, trial: Trial) -> dict[str, Any] | None:
        return self._result_of(trial).config if hasattr(self, "_run") else trial.config

    def _result_of(self, trial: Trial) -> Result:
        if not isinstance(trial, Trial):
            raise TypeError(f"trial is {trial!r}. Give one of `trials`, such as `best_trial`.")
        return Result._of(trial._run, trial._job, Checkpoint)

    def _require_best(self) -> Trial:
        best = self.get_best_trial()
        if best is None:
            raise ValueError(self._grid()._why_no_best())
        return best

    def _last_results(self, trials: Sequence[Trial]) -> DataFrame:
        if not hasattr(self, "_run"):
            rows = (flatten({**trial.last_result, "trial_id": trial.trial_id}) for trial in trials)
            return frames.frame_of(rows).set_index("trial_id")
        results = ({**last_result_of(t._run.state, t._job), "trial_id": t.trial_id} for t in trials)
        frame = frames.frame_of(frames.flat(self._run, result) for result in results)
        return frame.set_index("trial_id") if trials else frame

"""A run's trials and their results, as `tune.run` returns them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trialhead._core.rows import last_result_of
from trialhead._core.score import best_job
from trialhead._history import History, frames, open_run, ranking
from trialhead._model.errors import NotARunError
from trialhead._model.layout import sweep_address
from trialhead._model.specs import Objective
from trialhead._model.values import flatten
from trialhead._result import Result
from trialhead._storage import open_storage
from trialhead.tune.experiment.trial import Trial
from trialhead.tune.result import DEFAULT_METRIC

if TYPE_CHECKING:
    from pandas import DataFrame

    from trialhead._checkpoints import Checkpoint


def open_sweep(path: str | os.PathLike[str], filesystem: Any, trust: bool = False) -> History:
    try:
        return open_run(path, filesystem, trust=trust)
    except NotARunError:
        storage = open_storage(path, filesystem)
        if not storage.exists("tuner.pkl"):
            raise
    raise ValueError(
        f"{storage.uri} was written by Ray, and only Ray can load its state. Read it with `trialhead why`. "
        "To search on from there, start a new run with its best configs as points_to_evaluate."
    )


class ExperimentAnalysis:
    """Reads the run in `experiment_checkpoint_path`, which is `storage_path/name`.

    The default metric and mode are the run's own, unless others are given. Nothing from the run is executed:
    a stored object, such as a class in a config, is a stand-in that prints as it did. `trust=True` unpickles
    them, which can run any code.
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
        objective = run.state.spec.objective
        self._run = run
        self.default_metric = metric or (objective.metric if objective else run.state.spec.metric)
        self.default_mode = ranking.check_mode(mode) if mode else objective.mode if objective else None

    @cached_property
    def trials(self) -> list[Trial]:
        return [Trial(self._run, job) for job in self._run.jobs()]

    @property
    def experiment_path(self) -> str:
        path, number = self._run.storage.path, self._run.state.only_sweep
        return path if number is None else sweep_address(path, number)

    @property
    def best_trial(self) -> Trial | None:
        return self.get_best_trial()

    @property
    def best_config(self) -> dict[str, Any] | None:
        return self.get_best_config()

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self._require_best())

    @property
    def best_result(self) -> dict[str, Any]:
        return self._require_best().last_result

    @property
    def best_result_df(self) -> DataFrame:
        return self._last_results([self._require_best()])

    @property
    def best_dataframe(self) -> DataFrame:
        return frames.history(self._run, self._require_best()._job)

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        """Each trial's last result, by trial id."""
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> DataFrame:
        return self._last_results(self.trials)

    @cached_property
    def trial_dataframes(self) -> dict[str, DataFrame]:
        """Each trial's reports, by trial id."""
        return {trial.trial_id: frames.history(self._run, trial._job) for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> DataFrame:
        """One row for each trial that reported: its last, or its best if a metric or mode is given."""
        objective = self._objective(metric, mode) if metric or mode else None
        state, records, ranked = self._run.state, [], False
        reporting = [trial._job for trial in self.trials if trial._job.rows]
        for job in reporting:
            best = ranking.best_row(state, job, objective) if objective else None
            ranked = ranked or best is not None
            records.append({**frames.flat_result(self._run, job, best or job.rows[-1]), "logdir": job.id})
        if objective and reporting and not ranked and not any(objective.metric in row for row in records):
            raise ValueError(ranking.why_no_best(state, reporting, objective))
        return frames.frame_of(records)

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        """None if no trial can be ranked. A lone trial is the best, whatever it reported.

        A failed trial wins only if no other has a finite score. Under `Repeater`, it is the best repeat of
        the config with the best mean.

        `scope` says what stands for a trial: its `"last"` value, the best of `"all"`, or a mean
        (`"avg"`, `"last-5-avg"`, `"last-10-avg"`).
        """
        ranking.check_scope(scope)
        if mode is not None:
            ranking.check_mode(mode)
        if len(self.trials) == 1:
            return self.trials[0]
        jobs = (trial._job for trial in self.trials)
        best = best_job(self._run.state, jobs, self._objective(metric, mode), scope, filter_nan_and_inf)
        return next((trial for trial in self.trials if trial._job is best), None)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        best = self.get_best_trial(metric, mode, scope)
        return None if best is None else self._result_of(best).config

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """The trial's best kept checkpoint. None if none of them has a number for the metric."""
        objective = self._objective(metric or self.default_metric or "training_iteration", mode)
        try:
            return self._result_of(trial).get_best_checkpoint(objective.metric, objective.mode)
        except RuntimeError:
            return None

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        """The latest checkpoint of `trial`, or else of the best trial by `metric` and `mode`."""
        trial = trial or self.get_best_trial(metric, mode)
        return None if trial is None else self._result_of(trial).checkpoint

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        """Configs by trial id. With `prefix` they are flat, with keys like `config/lr`."""
        configs = {trial.trial_id: self._result_of(trial).config or {} for trial in self.trials}
        delimiter = self._run.state.spec.delimiter
        return {key: flatten({"config": it}, delimiter) if prefix else it for key, it in configs.items()}

    def _result_of(self, trial: Trial) -> Result:
        from trialhead.tune.checkpoint import Checkpoint

        if not isinstance(trial, Trial):
            raise TypeError(f"trial is {trial!r}. Give one of `trials`, such as `best_trial`.")
        return Result._of(trial._run, trial._job, Checkpoint)

    def _objective(self, metric: str | None = None, mode: str | None = None) -> Objective:
        """What to rank by, with the defaults filled in."""
        metric, mode = metric or self.default_metric, mode or self.default_mode
        if not metric and any(
            DEFAULT_METRIC in t._job.rows[-1].report.metrics for t in self.trials if t._job.rows
        ):
            metric = DEFAULT_METRIC
        if not metric or not mode:
            missing = " and ".join(name for name, given in (("metric", metric), ("mode", mode)) if not given)
            raise ValueError(
                f"Ranking trials needs a {missing}. Pass metric='...' and mode='min' or 'max', here or "
                "to TuneConfig."
            )
        return Objective(metric, ranking.check_mode(mode))

    def _why_no_best(self, metric: str | None = None, mode: str | None = None, scope: str = "last") -> str:
        jobs = [trial._job for trial in self.trials]
        why = ranking.why_no_best(self._run.state, jobs, self._objective(metric, mode), scope)
        return f"There is no best trial. {why}"

    def _require_best(self) -> Trial:
        best = self.get_best_trial()
        if best is None:
            raise ValueError(self._why_no_best())
        return best

    def _last_results(self, trials: Sequence[Trial]) -> DataFrame:
        results = ({**last_result_of(self._run.state, t._job), "trial_id": t.trial_id} for t in trials)
        frame = frames.frame_of(frames.flat(self._run, result) for result in results)
        return frame.set_index("trial_id") if trials else frame

"""What `Tuner.fit` returns."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, overload

from trialhead._core.state import Job
from trialhead._history import History, frames, ranking
from trialhead._history.catalog import JobList
from trialhead._model.checks import check_count
from trialhead._model.layout import sweep_address
from trialhead._model.specs import Objective
from trialhead._result import Result
from trialhead.tune.checkpoint import Checkpoint
from trialhead.tune.result import DEFAULT_METRIC

if TYPE_CHECKING:
    from pandas import DataFrame

    from trialhead._present.why import Findings

__all__ = ["ResultGrid"]

_SHOWN_IN_REPR = 10


class _Analysis(Protocol):
    def _grid(self) -> ResultGrid: ...


class ResultGrid:
    """One `Result` for each trial, in the order in which the trials were made.

    It works like a list. A result is loaded when it is first asked for.

    Args:
        experiment_analysis: The `ExperimentAnalysis` of a stored run.
    """

    def __init__(self, experiment_analysis: _Analysis | History) -> None:
        source = experiment_analysis
        if isinstance(source, History):
            self._show(source, source.jobs())
        elif hasattr(source, "_grid"):
            vars(self).update(vars(source._grid()))
        else:
            raise TypeError(
                f"ResultGrid takes an ExperimentAnalysis, not {source!r}. To read a stored run, "
                "use ResultGrid(ExperimentAnalysis(path))."
            )

    @classmethod
    def _of(cls, run: History, indexes: Iterable[int], metric: str | None, mode: str | None) -> ResultGrid:
        grid = cls.__new__(cls)
        grid._show(run, run.all_jobs.at(indexes), metric, mode)
        return grid

    def _show(self, run: History, jobs: JobList, metric: str | None = None, mode: str | None = None) -> None:
        objective = run.spec.objective
        self._run, self._jobs = run, jobs
        self._metric = metric or (objective.metric if objective else run.spec.metric)
        self._mode = ranking.check_mode(mode) if mode else objective.mode if objective else None
        self._results: dict[int, Result] = {}  # By the job's index.

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultGrid._of, (self._run, self._jobs.indexes, self._metric, self._mode)

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Result]:
        return map(self._result_of, self._jobs)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        if isinstance(index, slice):
            return list(map(self._result_of, self._jobs[index]))
        return self._result_of(self._jobs[index])

    @property
    def experiment_path(self) -> str:
        """The run's folder, on `filesystem`."""
        path, number = self._run.storage.path, self._run.state.only_sweep
        return path if number is None else sweep_address(path, number)

    @property
    def filesystem(self) -> Any:
        """The PyArrow filesystem that holds the run."""
        return self._run.storage.filesystem

    @property
    def errors(self) -> list[Exception]:
        """The error of each trial that failed."""
        failed = map(self._result_of, self._jobs.among("status", "ERROR"))
        return [result.error for result in failed if result.error is not None]

    @property
    def num_errors(self) -> int:
        """How many trials failed."""
        return self._jobs.values("status").count("ERROR")

    @property
    def num_terminated(self) -> int:
        """How many trials ended without an error."""
        return self._jobs.values("status").count("TERMINATED")

    @property
    def confirmed(self) -> DataFrame:
        """What `Confirm` found: one row for each leader, best first.

        It has `config/KEY`, the `mean` of `n` runs, and `low` and `high`: 95% intervals that hold for all
        rows at once. `failed` runs gave no result, and `tied` leaders can't be told apart from the winner.
        `search` is the score that the leader's `trial` had, and `result` is the run nearest to the mean.

        Raises:
            RuntimeError: If the run has confirmed nothing. It says why.
        """
        from trialhead._present.confirmation import confirmed_frame

        return confirmed_frame(self._run)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """Returns the result of the best trial.

        A failed trial wins only if no other has a finite score. Under `Repeater`, it is the best repeat of
        the config with the best mean. After `Confirm`, it is the winner's run that came nearest to its mean,
        unless another metric, mode or scope is asked for. A lone trial is the best, whatever it reported.

        Args:
            metric: What to rank by. By default, the run's metric.
            mode: "min" or "max". By default, the run's mode.
            scope: What stands for a trial: its "last" value, the best of "all", or a mean ("avg",
                "last-5-avg" or "last-10-avg").
            filter_nan_and_inf: If False, infinity counts as a number, and NaN wins where there is no other.

        Raises:
            RuntimeError: If no trial can be ranked. It says why.
        """
        best = self._best_job(metric, mode, scope, filter_nan_and_inf)
        if best is None:
            raise RuntimeError(self._why_no_best(metric, mode, scope))
        return self._result_of(best)

    def top(
        self, k: int, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> list[Result]:
        """Returns the best `k` results, best first, as `get_best_result` ranks them.

        There are fewer if fewer have a finite score. Under `Repeater`, each is of another config.
        After `Confirm`, the first are one run of each leader, in the order of `confirmed`.

        Args:
            k: How many.
            metric: What to rank by. By default, the run's metric.
            mode: "min" or "max". By default, the run's mode.
            scope: What stands for a trial, as in `get_best_result`.

        Raises:
            RuntimeError: If no trial can be ranked. It says why.
        """
        count = check_count("k", k)
        best = self.get_best_result(metric, mode, scope)
        if len(self) == 1:
            return [best]
        jobs = ranking.best_jobs(self._run, self._jobs, self._objective(metric, mode), scope, count)
        return list(map(self._result_of, jobs))

    def pareto(self, metric: Sequence[str] | None = None, mode: Sequence[str] | None = None) -> list[Result]:
        """Returns the results that no other beats in every objective, from the best by the first.

        A trial counts with its last number for each, if all are finite. Failed trials count only if no other
        does.

        Args:
            metric: The objectives. By default, the run's.
            mode: "min" or "max" for each. By default, the run's.

        Raises:
            RuntimeError: If no trial can be ranked. It says why.
        """
        objectives = ranking.objectives_of(self._run, metric, mode)
        if not (front := ranking.pareto_front(self._run, self._jobs, *objectives)):
            raise RuntimeError(
                f"There is no front. {ranking.why_no_front(self._run, self._jobs, objectives)}"
            )
        return list(map(self._result_of, reversed(front)))

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> DataFrame:
        """Returns one row for each trial: its last report or else its best, if it has reported.

        Each row also has the trial's `state`, `stop_reason` and `error`. Where a metric has one of these
        names, it keeps it, and the trial's column is named as in `trial/error`.

        Args:
            filter_metric: Take each trial's best report by this metric.
            filter_mode: "min" or "max". If only one of the two is given, the other is the run's.
        """
        from trialhead._present.runs import ENDING_COLUMNS, confirms_of, ending_of

        objective = self._objective(filter_metric, filter_mode) if filter_metric or filter_mode else None
        run, reporting, records, ranked = self._run, self._jobs.where("row_count"), [], False
        for job in self._jobs:
            if not job.row_count:
                records.append(
                    {**frames.flat(run, {"trial_id": job.id, "config": job.config}), "logdir": job.id}
                )
                continue
            best = ranking.best_row(run, job, objective) if objective else None
            ranked = ranked or best is not None
            records.append({**frames.flat_result(run, job, best or job.last_row), "logdir": job.id})
        if objective and reporting and not ranked and not any(objective.metric in row for row in records):
            raise ValueError(ranking.why_no_best(run, reporting, objective))
        names = {
            it: f"trial/{it}" if any(it in row for row in records) else it
            for it in (*ENDING_COLUMNS, "confirms")
        }
        for row, job in zip(records, self._jobs, strict=True):
            row.update({names[key]: value for key, value in (ending_of(job) | confirms_of(run, job)).items()})
        return frames.frame_of(records)

    def why(self) -> Findings:
        """Returns what `trialhead why` finds in this run: a list, worst first. Print it to read it."""
        from trialhead._present.why import why

        return why(self._run)

    def __repr__(self) -> str:
        shown = [repr(result).replace("\n", "\n  ") for result in self[:_SHOWN_IN_REPR]]
        if len(self) > _SHOWN_IN_REPR:
            shown.append(f"... and {len(self) - _SHOWN_IN_REPR:,} more")
        return "ResultGrid<[\n  " + ",\n  ".join(shown) + "\n]>"

    def _repr_html_(self) -> str:
        from trialhead._present import html

        if len(self) < len(self._run.jobs()):
            return html.some_trials_html(self._run, self._jobs, time.time())
        return html.run_html(self._run, time.time())

    def _result_of(self, job: Job) -> Result:
        if job.index not in self._results:
            self._results[job.index] = Result._of(self._run, job, Checkpoint)
        return self._results[job.index]

    def _best_job(self, metric: str | None, mode: str | None, scope: str, finite_only: bool) -> Job | None:
        ranking.check_scope(scope)
        if mode is not None:
            ranking.check_mode(mode)
        if len(self) == 1:
            return self._jobs[0]
        return ranking.best_job(self._run, self._jobs, self._objective(metric, mode), scope, finite_only)

    def _objective(self, metric: str | None = None, mode: str | None = None) -> Objective:
        """What to rank by, with the defaults filled in."""
        metric, mode = metric or self._metric, mode or self._mode
        if several := [it.metric for it in self._run.spec.objectives]:
            mode = mode or ranking.own_mode(self._run, metric)
            if not metric:
                raise ValueError(
                    f"The run has several objectives, {several}, so no one trial is the best. Use pareto(), "
                    f"or rank by one of them, as in get_best_result({several[0]!r})."
                )
        if not metric and any(job.last and DEFAULT_METRIC in job.last.report.metrics for job in self._jobs):
            metric = DEFAULT_METRIC
        if not metric or not mode:
            missing = " and ".join(name for name, given in (("metric", metric), ("mode", mode)) if not given)
            raise ValueError(
                f"Ranking trials needs a {missing}. Pass metric='...' and mode='min' or 'max', here or "
                "to TuneConfig."
            )
        return Objective(metric, ranking.check_mode(mode))

    def _why_no_best(self, metric: str | None = None, mode: str | None = None, scope: str = "last") -> str:
        why = ranking.why_no_best(self._run, self._jobs, self._objective(metric, mode), scope)
        return f"There is no best trial. {why}"

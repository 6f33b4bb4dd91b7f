"""What `Tuner.fit` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, overload

from trialhead._history import History
from trialhead._result import Result
from trialhead.tune.analysis import ExperimentAnalysis

if TYPE_CHECKING:
    from pandas import DataFrame

    from trialhead._present.why import Findings

__all__ = ["ResultGrid"]

_SHOWN_IN_REPR = 10


class ResultGrid:
    """One `Result` for each trial, in the order in which the trials were made."""

    def __init__(self, experiment_analysis: ExperimentAnalysis | History) -> None:
        if isinstance(experiment_analysis, History):
            experiment_analysis = ExperimentAnalysis._of(experiment_analysis)
        if not isinstance(experiment_analysis, ExperimentAnalysis):
            raise TypeError(
                f"ResultGrid takes an ExperimentAnalysis, not {experiment_analysis!r}. To read a stored run, "
                "use ResultGrid(ExperimentAnalysis(path))."
            )
        self._experiment_analysis = experiment_analysis
        self._results = [experiment_analysis._result_of(trial) for trial in experiment_analysis.trials]

    def __reduce__(self) -> tuple[Any, ...]:
        return ResultGrid, (self._experiment_analysis,)

    def __len__(self) -> int:
        return len(self._results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self._results)

    @overload
    def __getitem__(self, index: int) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> list[Result]: ...
    def __getitem__(self, index: int | slice) -> Result | list[Result]:
        return self._results[index]

    @property
    def experiment_path(self) -> str:
        """The run's folder, on `filesystem`."""
        return self._experiment_analysis.experiment_path

    @property
    def filesystem(self) -> Any:
        return self._experiment_analysis._run.storage.filesystem

    @property
    def errors(self) -> list[Exception]:
        return [result.error for result in self._results if result.error is not None]

    @property
    def num_errors(self) -> int:
        return sum(trial.status == "ERROR" for trial in self._experiment_analysis.trials)

    @property
    def num_terminated(self) -> int:
        """How many trials ended without an error."""
        return sum(trial.status == "TERMINATED" for trial in self._experiment_analysis.trials)

    def get_best_result(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Result:
        """The result of the best trial. If no trial can be ranked, a `RuntimeError` says why.

        A failed trial wins only if no other has a finite score. Under `Repeater`, it is the best repeat of
        the config with the best mean.

        `metric` and `mode` default to the run's. `scope` says what stands for a trial: its `"last"` value,
        the best of `"all"`, or a mean (`"avg"`, `"last-5-avg"`, `"last-10-avg"`).
        """
        analysis = self._experiment_analysis
        best = analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf)
        if best is None:
            raise RuntimeError(analysis._why_no_best(metric, mode, scope))
        return self._results[analysis.trials.index(best)]

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> DataFrame:
        """One row for each trial that reported: its last, or its best by `filter_metric`."""
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def why(self) -> Findings:
        """What `trialhead why` finds in this run: a list, worst first. Print it to read it."""
        from trialhead._present.why import why

        return why(self._experiment_analysis._run)

    def __repr__(self) -> str:
        shown = [repr(result).replace("\n", "\n  ") for result in self._results[:_SHOWN_IN_REPR]]
        if len(self) > _SHOWN_IN_REPR:
            shown.append(f"... and {len(self) - _SHOWN_IN_REPR:,} more")
        return "ResultGrid<[\n  " + ",\n  ".join(shown) + "\n]>"

"""What `runs.open` and `runs.compare` return."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trialhead._history.frames import frame_of
from trialhead._history.history import History
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.ranking import check_mode, objectives_of, own_mode, pareto_front
from trialhead._model.checks import check_choice, check_count, check_type
from trialhead._model.specs import Objective
from trialhead._model.units import count_of
from trialhead._model.values import Values
from trialhead._present import comparison, html
from trialhead._present import runs as rows
from trialhead._present.confirmation import confirmed_frame
from trialhead._present.plots import progress
from trialhead._present.plots.common import titled
from trialhead._present.plots.curves import curves
from trialhead._present.plots.figures import figure_of, grid_of
from trialhead._present.plots.parameters import parameters
from trialhead._present.progress.notebook import table_html
from trialhead._present.text import format_value

if TYPE_CHECKING:
    from pandas import DataFrame, Series

    from trialhead._present.why import Findings

    Figure = Any  # `plotly.graph_objects.Figure`, which has no annotations.

MAX_SLICES = 12


def frame_of_runs(runs: list[Values]) -> DataFrame:
    import pandas

    frame = frame_of(runs, rows.RUN_COLUMNS)
    return frame.assign(started=pandas.to_datetime(frame["started"].astype(float), unit="s", utc=True))


class Run:
    """A run as it stood when `runs.open` read it. Open it again to see what it has done since."""

    def __init__(self, history: History) -> None:
        self._history, self._read_at = history, time.time()

    @cached_property
    def _row(self) -> Values:
        return rows.run_row(self._history, rows.own_objective(self._history), self._read_at)

    @property
    def name(self) -> str:
        """The name of its folder."""
        return str(self._row["name"])

    @property
    def path(self) -> str:
        """Its folder or URI."""
        return self._history.address

    @property
    def kind(self) -> str:
        """One of "tune", "train" and "rl"."""
        return rows.kind_of(self._history)

    @property
    def state(self) -> str:
        """One of "running", "finished", "interrupted" and "failed"; or "unknown", for a run of Ray Train."""
        return self._history.standing

    @property
    def metric(self) -> str | None:
        """What it ranks by, if it says."""
        metric: str | None = self._row["metric"]
        return metric

    @property
    def mode(self) -> str | None:
        """Whether its metric is best at its "min" or its "max", if it says."""
        mode: str | None = self._row["mode"]
        return mode

    @property
    def best(self) -> float | None:
        """The metric in the best trial or a trainer's best report, or its confirmed mean. Or None."""
        best: float | None = self._row["best"]
        return best

    @property
    def confirmed(self) -> DataFrame:
        """As `ResultGrid.confirmed`: each leader's mean under fresh seeds, and its interval."""
        return confirmed_frame(self._history)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was guessed about a folder of Ray's, and which of its files could not be read."""
        return tuple(rows.notes_of(self._history))

    @property
    def trials(self) -> DataFrame:
        """One row for each trial: `id`, `state`, `stop_reason`, `error`, `config/KEY` and each metric."""
        return self._trials.copy()

    @property
    def curves(self) -> DataFrame:
        """One row for each report: `id`, `training_iteration`, `time_total_s` and each metric."""
        return self._curves.copy()

    @property
    def episodes(self) -> DataFrame:
        """One row for each episode that an RL run has saved by now. `read_episodes` reads only some."""
        return self.read_episodes()

    def read_episodes(self, steps: Iterable[int] | None = None, split: str | None = None) -> DataFrame:
        """Returns saved episodes of an RL run: `step`, `prompt`, `completion`, `reward`, `failure` and more.

        Args:
            steps: Only those of these steps.
            split: Only those of "train", or of "eval".
        """
        from trialhead._history.episodes import read_episodes

        if self.kind != "rl":
            raise ValueError(f"{self.path} is a {self.kind} run. Only an RL run has episodes.")
        check_type("steps", steps, Iterable, "a list or a range of steps")
        check_choice("split", split, ("train", "eval", None))
        wanted = None if steps is None else {check_count("A step", step, least=0) for step in steps}
        return read_episodes(self._history, wanted, split).to_pandas()

    @cached_property
    def _trials(self) -> DataFrame:
        return frame_of(rows.trial_rows(self._history), rows.TRIAL_COLUMNS)

    @cached_property
    def _curves(self) -> DataFrame:
        return frame_of(rows.report_rows(self._history), rows.REPORT_COLUMNS)

    @property
    def objectives(self) -> dict[str, str]:
        """The mode of each metric that it optimises."""
        spec = self._history.spec
        return {it.metric: it.mode for it in spec.objectives or filter(None, [spec.objective])}

    def pareto(self, metrics: Sequence[str] | None = None, modes: Sequence[str] | None = None) -> DataFrame:
        """Returns the rows of `trials` that no other beats in every objective, best by the first one first.

        Args:
            metrics: The objectives. By default, the run's.
            modes: "min" or "max" for each. By default, the run's.
        """
        run = self._sweep()
        objectives = objectives_of(run, metrics, modes)
        for objective in objectives:
            rows.check_reported(run, objective.metric)
        places = {trial: place for place, trial in enumerate(run.jobs().values("id"))}
        front = pareto_front(run, run.jobs(), *objectives)[::-1]
        return self.trials.iloc[[places[job.id] for job in front]]

    def why(self) -> Findings:
        """Returns what `trialhead why` finds in this run: a list, worst first. Print it to read it."""
        from trialhead._present.why import why

        return why(self._history)

    def importance(self, metric: str | None = None) -> Series:
        """Returns each parameter's share in deciding how the trials rank, greatest first.

        A share is what a random forest's predictions lose when that parameter is shuffled.
        `attrs["explained"]` is how much of the ranking the forest predicts.

        Args:
            metric: What to rank by. By default, the run's metric.

        Raises:
            ValueError: If too few trials have ended, or the forest predicts too little to say.
        """
        import pandas

        answer = self._parameters(metric, slices=0)
        found, names = answer["importance"], [axis["name"] for axis in answer["axes"]]
        if found["explained"] is None:
            raise ValueError(
                f"Importance needs {found['needs']} ended trials, and there are {found['trials']}."
            )
        if found["shares"] is None:
            raise ValueError(
                f"A random forest predicts {found['explained']:.0%} of the ranking of {found['trials']:,} "
                "trials, which is too little to say what matters."
            )
        shares = pandas.Series(found["shares"], names, name="importance").sort_values(ascending=False)
        shares.attrs["explained"] = found["explained"]
        return shares

    def plot_curves(self, metric: str | None = None, *, by_time: bool = False) -> Figure:
        """Returns a Plotly figure of learning curves: by trial for a sweep, by rank for a trainer.

        Args:
            metric: What to plot. By default, the run's metric.
            by_time: Whether to plot against training time, not iterations.
        """
        metric = self._metric(metric)
        figure = figure_of(curves(self._history, Leaderboard(self._history), metric), by_time)
        return figure.update_yaxes(titled(metric))

    def plot_history(self, metric: str | None = None, mode: str | None = None) -> Figure:
        """Returns a Plotly figure of each trial's latest value, and of the best so far.

        Args:
            metric: What to plot. By default, the run's metric.
            mode: "min" or "max". By default, the run's mode.
        """
        objective = rows.objective_of(self._sweep(), self._metric(metric), mode)
        return figure_of(progress.history(self._history, objective))

    def plot_parameters(self, metric: str | None = None) -> Figure:
        """Returns a Plotly figure of the metric against each parameter, for the 12 that matter most.

        Args:
            metric: What to plot. By default, the run's metric.
        """
        answer = self._parameters(metric, MAX_SLICES)
        drawn, total = len(answer["trials"]), answer["total"]
        notes = [f"{drawn:,} of {total:,} trials: the best and an even sample."] * (drawn < total)
        notes += ["Configs changed during the run, and these are the last."] * answer["configs_changed"]
        return grid_of(answer["slices"], " ".join(notes))

    def plot_pareto(self, metrics: Sequence[str] | None = None, modes: Sequence[str] | None = None) -> Figure:
        """Returns a Plotly figure of two metrics, with a line through the trials that no other beats in both.

        Args:
            metrics: Two names, for the x and y axes. By default, the run's first two objectives.
            modes: "min" or "max" for each. By default, the run's.
        """
        own = self.objectives
        metrics = list(own)[:2] if metrics is None else metrics
        if modes is None:
            modes = [own.get(str(it), "") for it in metrics] if isinstance(metrics, (list, tuple)) else []
        for name, given in (("metrics", metrics), ("modes", modes)):
            if not isinstance(given, (list, tuple)) or len(given) != 2 or not all(given):
                raise ValueError(f"{name} is {given!r}. Give a list of two, one for each axis.")
        run = self._sweep()
        across, up = (Objective(self._metric(metrics[axis]), check_mode(modes[axis])) for axis in (0, 1))
        return figure_of(progress.pareto(run, across, up))

    def _metric(self, metric: str | None) -> str:
        check_type("metric", metric, str, "a metric's name")
        if (metric := metric or self.metric) is None:
            raise ValueError(f"{self.path} has no metric of its own. Name one of the columns of `curves`.")
        rows.check_reported(self._history, metric)
        return metric

    def _sweep(self) -> History:
        if self._history.kind != "tune":
            raise ValueError(
                f"{self.path} is one training run, with no trials to compare. Use plot_curves()."
            )
        return self._history

    def _parameters(self, metric: str | None, slices: int) -> dict[str, Any]:
        run, metric = self._sweep(), self._metric(metric)
        mode = own_mode(run, metric)
        answer = parameters(run, Leaderboard(run), metric, mode, slices)
        if not answer["axes"]:
            raise ValueError(
                f"No parameter varies in the {count_of(answer['total'], 'trial')} with a finite {metric!r}."
            )
        return answer

    def __repr__(self) -> str:
        shown: dict[str, Any] = {key: self._row[key] for key in ("name", "kind", "state", "trials")}
        best = "" if self.best is None else f", metric={self.metric!r}, best={format_value(self.best)}"
        return f"Run({', '.join(f'{key}={value!r}' for key, value in shown.items())}{best})"

    def _repr_html_(self) -> str:
        return html.run_html(self._history, self._read_at)


class Comparison:
    """Runs side by side. It prints as `trialhead compare` does."""

    def __init__(self, compared: comparison.Compared) -> None:
        self._compared = compared

    @property
    def summary(self) -> DataFrame:
        """One row for each run: as in `runs.list`, with its compute and `best_at_equal_compute`."""
        return frame_of_runs(self._compared.runs)

    @property
    def progress(self) -> DataFrame:
        """One row each time a run had a new best, with the compute that it had spent by then."""
        return frame_of(self._compared.progress, ("name", "id", "best", "trial_s", "cpu_s", "gpu_s"))

    @property
    def differences(self) -> DataFrame:
        """What differs, as text: a row for each `section` and `key`, and a column for each run."""
        import pandas

        found = self._compared.differences
        keys = [[it.section for it in found], [it.key for it in found]]
        index = pandas.MultiIndex.from_arrays(keys, names=["section", "key"])
        return pandas.DataFrame([it.values for it in found], index, self._compared.names)

    def plot(self) -> Figure:
        """Returns a Plotly figure of each run's best so far, against the compute that it had spent."""
        return figure_of(progress.against_compute(self._compared))

    def __repr__(self) -> str:
        return comparison.comparison_text(self._compared)

    def _repr_html_(self) -> str:
        tables = (comparison.summary_table(self._compared), comparison.differences_table(self._compared))
        return html.block(*map(table_html, tables), *map(html.line, comparison.remarks(self._compared)))

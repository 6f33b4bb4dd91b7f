"""The scheduler contract, and the default scheduler that lets every trial finish."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from trialhead._model.rebuildable import Rebuildable

if TYPE_CHECKING:
    from trialhead.tune.experiment import Trial
    from trialhead.tune.schedulers.controller import TuneController


class TrialScheduler(Rebuildable):
    """Decides, at each result, whether a trial goes on. Override the hooks that you need.

    Hooks run one at a time in the driver. A restore builds the scheduler again and repeats the calls in
    order, so let its state follow from them alone.

    Method args:
        tune_controller: The `TuneController`, which lists the run's trials and acts on them.
        trial: The trial that the call is about.
        result: What it reported, with nested keys joined by "/".
        checkpoint_path: The file that `save` writes and `restore` reads.

    Example:
        >>> class StopWhenDiverged(tune.schedulers.FIFOScheduler):
        ...     def on_trial_result(self, tune_controller, trial, result):
        ...         return self.STOP if result["loss"] > 100 else self.CONTINUE
        >>> config = tune.TuneConfig(scheduler=StopWhenDiverged())
    """

    CONTINUE: Final = "CONTINUE"
    PAUSE: Final = "PAUSE"
    STOP: Final = "STOP"
    NOOP: Final = "NOOP"  # The scheduler has already acted through the controller.

    # Class-level defaults, since a subclass need not call this class's constructor.
    _metric: str | None = None
    _mode: str | None = None

    @property
    def metric(self) -> str | None:
        """The result key to compare."""
        return self._metric

    @metric.setter
    def metric(self, metric: str | None) -> None:
        self._metric = metric

    @property
    def mode(self) -> str | None:
        """Either "min" or "max"."""
        return self._mode

    @mode.setter
    def mode(self, mode: str | None) -> None:
        self._mode = mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Takes the run's objective. Returns False if that contradicts the scheduler's own.

        Args:
            metric: The run's metric.
            mode: The run's mode.
            spec: The run's `seed` and `num_samples`, among others.
        """
        if any(
            ours and theirs and ours != theirs
            for ours, theirs in [(self._metric, metric), (self._mode, mode)]
        ):
            return False
        self._metric = self._metric or metric
        self._mode = self._mode or mode
        return True

    def on_trial_add(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial was created. Only here may a scheduler change `trial.config`."""

    def on_trial_result(self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]) -> str:
        """Returns CONTINUE, PAUSE, STOP or NOOP. After a retry, a trial may report a step again."""
        return self.CONTINUE

    def on_trial_complete(
        self, tune_controller: TuneController, trial: Trial, result: dict[str, Any]
    ) -> None:
        """A trial finished by itself or by a stopper. Not called after this scheduler's own STOP."""

    def on_trial_error(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial failed for good."""

    def on_trial_remove(self, tune_controller: TuneController, trial: Trial) -> None:
        """A trial was ended while it was pending or paused."""

    def on_idle(self, tune_controller: TuneController) -> None:
        """Nothing runs, and no trial can be created or was chosen. This may release paused trials."""

    def choose_trial_to_run(self, tune_controller: TuneController) -> Trial | None:
        """The pending or paused trial to start next, if any. Must change nothing."""
        live = tune_controller.get_live_trials()
        waiting = (trial for status in ("PENDING", "PAUSED") for trial in live if trial.status == status)
        return next(waiting, None)

    def debug_string(self) -> str:
        """The scheduler's state in a few lines, for a progress reporter."""
        return f"Using {type(self).__name__}."

    def save(self, checkpoint_path: str) -> None:
        """Pickles the scheduler's state, for your own use: `Tuner.restore` doesn't need it."""
        import cloudpickle

        with open(checkpoint_path, "wb") as file:
            cloudpickle.dump(self.__dict__, file)

    def restore(self, checkpoint_path: str) -> None:
        """Loads the state that `save` wrote."""
        import pickle

        with open(checkpoint_path, "rb") as file:
            self.__dict__.update(pickle.load(file))


class FIFOScheduler(TrialScheduler):
    """Runs trials in order of creation, each to its end."""

    def debug_string(self) -> str:
        return "Using FIFO scheduling algorithm."

"""Hooks into a sweep. They run in the driver, between its other work, so keep them quick."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trialhead._checkpoints import Checkpoint
    from trialhead.tune.experiment.trial import Trial


class Callback:
    """Hooks into a sweep. Override those that you need, and pass an instance in `RunConfig(callbacks=[...])`.

    Hooks are called by keyword, in the process that called `fit()`.

    Method args:
        iteration: The number of turns that the driver's loop has made. It doesn't count reports.
        trials: Every trial so far, in order of creation.
        trial: The trial that the call is about.
        result: What the trial reported, with the keys that Tune adds.
        checkpoint: The checkpoint that was stored.
        info: Takes the keywords that later releases may add.

    Example:
        >>> class Losses(tune.Callback):
        ...     def on_trial_result(self, iteration, trials, trial, result, **info):
        ...         seen.append(result["loss"])
        >>> seen, config = [], tune.RunConfig(callbacks=[Losses()])
        >>> results = tune.Tuner(lambda config: {"loss": 0.5}, run_config=config).fit()
        >>> seen
        [0.5]
    """

    def setup(
        self,
        stop: Any = None,
        num_samples: int | None = None,
        total_num_samples: int | None = None,
        **info: Any,
    ) -> None:
        """Called once, before the first trial.

        Args:
            stop: The `stop` of the `RunConfig`.
            num_samples: The `num_samples` of the `TuneConfig`.
            total_num_samples: How many trials are planned, grids included, or None if there is no end.
        """

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The driver begins a turn."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The driver has ended a turn."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial starts, or starts again."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial goes on from a checkpoint."""

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has stored a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """A trial has reported, and the scheduler and searcher have seen it."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has ended without an error. `trial.stop_reason` says why."""

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed, and will be retried."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed for good."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """Like `on_trial_save`, with the checkpoint."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """The run is over."""

    def get_state(self) -> dict[str, Any] | None:
        """Returns what to store with the run for `set_state`, or None."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        """Called on a restore, after `setup`.

        Args:
            state: What `get_state` last returned.
        """

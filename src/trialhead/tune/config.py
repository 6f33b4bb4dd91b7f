"""The settings of a sweep. Each is checked as it is made."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trialhead._model.checks import (
    check_bytes,
    check_choice,
    check_count,
    check_folder_name,
    check_objectives,
    check_seconds,
    check_type,
)

if TYPE_CHECKING:
    from trialhead.tune.callback import Callback
    from trialhead.tune.confirm import Confirm
    from trialhead.tune.experiment import Trial
    from trialhead.tune.progress_reporter import ProgressReporter
    from trialhead.tune.schedulers import TrialScheduler
    from trialhead.tune.search import Searcher


@dataclass
class TuneConfig:
    """What a sweep optimises, and how it searches.

    Args:
        mode: "min" or "max": which way `metric` is better. Or a list, with one for each metric.
        metric: The result key that ranks trials, such as "loss" or "eval/acc". Every report must have it.
            A list names several objectives, and `results.pareto()` then has the best trade-offs.
        search_alg: A `Searcher`, or its name, such as "auto". The default is grid and random search.
        scheduler: A `TrialScheduler`, or its name, such as "auto". By default no trial is stopped early.
        num_samples: How often to sample the space, or to run its whole grid. -1 has no end.
        max_concurrent_trials: The most trials that run at once. By default, all that fit.
        time_budget_s: Ends the sweep after this long, counted over all of its restores.
        reuse_actors: Runs trial after trial in the same process, rather than each in a fresh one.
        trial_name_creator: Gives a trial's name, from its `Trial`.
        trial_dirname_creator: Gives the name of a trial's folder, from its `Trial`.
        chdir_to_trial_dir: Refused. To stay in the launch folder, set `RAY_CHDIR_TO_TRIAL_DIR=0`.
        seed: Gives the same configs on every run, and seeds each trial's `random`, NumPy and torch.
        trial_timeout_s: An attempt that runs longer is killed, and counts as a failure.
        confirm: A `Confirm` runs the leaders again under fresh seeds, and picks the best by their means.

    Example:
        >>> config = tune.TuneConfig(metric="loss", mode="min", num_samples=50, search_alg="auto", seed=0)
    """

    mode: str | Sequence[str] | None = None
    metric: str | Sequence[str] | None = None
    search_alg: Searcher | str | None = None
    scheduler: TrialScheduler | str | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool = False
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None
    chdir_to_trial_dir: bool | None = None
    _: KW_ONLY
    seed: int | None = None
    trial_timeout_s: float | timedelta | None = None
    confirm: Confirm | None = None

    def __post_init__(self) -> None:
        if isinstance(self.metric, (list, tuple)) or isinstance(self.mode, (list, tuple)):
            self.metric, self.mode = check_objectives(self.metric, self.mode)
        elif self.mode is not None:
            check_choice("mode", self.mode, ("min", "max"))
        check_type("metric", self.metric, (str, list), "the name of a metric, or a list of them")
        if self.metric == "":
            raise ValueError("metric is ''. Give the name of a metric, or leave it out.")
        _check_flags(self, "reuse_actors")
        check_count("num_samples", self.num_samples, least=0, special="no end")
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials, least=0)
        if self.seed is not None:
            check_count("seed", self.seed, least=0)
        for name in ("time_budget_s", "trial_timeout_s"):
            if getattr(self, name) is not None:
                check_seconds(name, getattr(self, name))
        for name in ("trial_name_creator", "trial_dirname_creator"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} is {getattr(self, name)!r}. Give a function of the trial.")
        if self.confirm is not None:
            from trialhead.tune.confirm import Confirm

            check_type(
                "confirm", self.confirm, Confirm, "a tune.Confirm, such as tune.Confirm(top=3, seeds=5)"
            )
            self.confirm.__post_init__()
        if self.chdir_to_trial_dir is not None:
            raise DeprecationWarning(
                "chdir_to_trial_dir is gone. To stay in the launch folder, set RAY_CHDIR_TO_TRIAL_DIR=0."
            )


@dataclass
class CheckpointConfig:
    """Which checkpoints are made and kept. Every deletion is recorded with its reason.

    Args:
        num_to_keep: For each trial: the best by score, or else the newest. Its latest stays too, and so do
            its best by the run's metric, and its last from before a metric went to NaN.
        checkpoint_score_attribute: The metric that ranks a trial's checkpoints.
        checkpoint_score_order: "min" or "max". Unless it is set, the run's mode. For another attribute than
            the run's metric, its name comes first: "val_loss" is minimised, and "accuracy" maximised. If the
            name doesn't say, the checkpoint at the other extreme stays too.
        checkpoint_frequency: A class trainable saves every so many iterations.
        checkpoint_at_end: A class trainable saves when it ends. By default it does.
        keep_best_trials: Across the run, only so many finished trials keep their checkpoints. With a score
            attribute, the best checkpoints of as many trials stay too.
        max_total_bytes: Once the run's checkpoints take more, the least needed go. A number, or a size such
            as "20GB". The best always stay, and so do those that a resume needs.

    Example:
        >>> best_two = tune.CheckpointConfig(num_to_keep=2, checkpoint_score_attribute="val_loss")
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = None
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None
    _: KW_ONLY
    keep_best_trials: int | None = None
    max_total_bytes: float | str | None = None

    def __post_init__(self) -> None:
        for name in ("num_to_keep", "keep_best_trials"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_type("checkpoint_score_attribute", self.checkpoint_score_attribute, str, "a metric's name")
        if self.checkpoint_score_order is not None:
            check_choice("checkpoint_score_order", self.checkpoint_score_order, ("min", "max"))
        check_count("checkpoint_frequency", self.checkpoint_frequency, least=0)
        _check_flags(self, "checkpoint_at_end")
        if self.max_total_bytes is not None:
            check_bytes("max_total_bytes", self.max_total_bytes)


@dataclass
class FailureConfig:
    """What happens when a trial fails.

    Args:
        max_failures: How often each trial is retried from its latest checkpoint. -1 is no limit.
        fail_fast: True ends the sweep at the first failure, and "raise" raises that failure.

    Example:
        >>> config = tune.RunConfig(failure_config=tune.FailureConfig(max_failures=2))
    """

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        check_count("max_failures", self.max_failures, least=0, special="no limit")
        fail_fast = self.fail_fast.lower() if isinstance(self.fail_fast, str) else self.fail_fast
        check_choice("fail_fast", fail_fast, (False, True, "raise"))
        if self.fail_fast and self.max_failures:
            raise ValueError(f"fail_fast allows no retry, and max_failures is {self.max_failures}. Drop one.")


@dataclass
class SyncConfig:
    """Whether the files that trials write in their working folders are uploaded to remote storage.

    Args:
        sync_period: They are uploaded with the first report after this many seconds.
        sync_timeout: The seconds that the upload at a trial's end may take.
        sync_artifacts: Turns the uploads on.
        sync_artifacts_on_checkpoint: They are also uploaded with each checkpoint.
    """

    sync_period: int = 300
    sync_timeout: int = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True

    def __post_init__(self) -> None:
        _check_flags(self, "sync_artifacts", "sync_artifacts_on_checkpoint")
        check_seconds("sync_timeout", self.sync_timeout)
        if self.sync_period != 0:
            check_seconds("sync_period", self.sync_period)


@dataclass
class RunConfig:
    """Where a sweep is stored, when its trials stop, and what it shows.

    Args:
        name: The run's folder in `storage_path`. By default, the trainable's name and the time.
        storage_path: A folder or a URI. The default is `RAY_STORAGE`, or else `~/ray_results`.
        storage_filesystem: A pyarrow or fsspec filesystem that `storage_path` is on.
        failure_config: Whether failed trials are retried.
        checkpoint_config: Which checkpoints are made and kept.
        sync_config: Whether trials' own files are uploaded to remote storage.
        verbose: How much progress is printed, from 0 to 3. The default is 2.
        stop: A dict of values that end a trial, a function of `(trial_id, result)`, or a `Stopper`.
        callbacks: `Callback` instances, which are called as trials start, report and end.
        progress_reporter: Prints progress in place of the built-in display.
        log_to_file: True writes `stdout` and `stderr` in each trial's folder. Or one or two file names.
        local_dir: Refused. Use `storage_path`.

    Example:
        >>> config = tune.RunConfig(name="first", storage_path="runs", stop={"training_iteration": 10})
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    sync_config: SyncConfig | None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: Sequence[Callback] | None = None
    progress_reporter: ProgressReporter | None = None
    log_to_file: bool | str | Sequence[str] = False
    local_dir: None = None

    def __post_init__(self) -> None:
        if self.local_dir is not None:
            raise DeprecationWarning(f"local_dir is no longer read. Use storage_path={self.local_dir!r}.")
        if self.name is not None:
            check_folder_name("name", self.name)
        check_type("storage_path", self.storage_path, (str, os.PathLike), "a path or a URI")
        check_type("callbacks", self.callbacks, (list, tuple), "a list of callbacks")
        reporter = self.progress_reporter
        if reporter is not None and (isinstance(reporter, type) or not hasattr(reporter, "should_report")):
            raise TypeError(
                f"progress_reporter is {reporter!r}. Give an instance, such as tune.CLIReporter()."
            )
        if self.verbose is not None:
            check_choice("verbose", self.verbose, (0, 1, 2, 3))
        self.failure_config = _as_tune_class(self.failure_config, FailureConfig, "failure_config")
        self.checkpoint_config = _as_tune_class(self.checkpoint_config, CheckpointConfig, "checkpoint_config")
        self.sync_config = _as_tune_class(self.sync_config, SyncConfig, "sync_config")


def check_again(tune_config: TuneConfig, run_config: RunConfig) -> None:
    """Repeats the configs' checks, since their fields may have been assigned to since they were made."""
    tune_config.__post_init__()
    run_config.__post_init__()
    for part in (run_config.failure_config, run_config.checkpoint_config, run_config.sync_config):
        assert part
        part.__post_init__()


def _check_flags(config: object, *names: str) -> None:
    """Refuses anything but a boolean or None, since text such as "false" would count as true."""
    for name in names:
        if getattr(config, name) is not None:
            check_choice(name, getattr(config, name), (True, False))


def as_run_config(config: Any) -> RunConfig:
    run_config: RunConfig = _as_tune_class(config, RunConfig, "run_config")
    return run_config


def _as_tune_class(config: Any, kind: type[Any], name: str) -> Any:
    """Older scripts hand Train's classes of the same name to Tune. What Tune has of those carries over."""
    if config is None or isinstance(config, kind):
        return config or kind()
    theirs = type(config)
    if theirs.__name__ != kind.__name__ or not theirs.__module__.startswith("trialhead."):
        raise TypeError(f"{name} is {config!r}. Give a trialhead.tune.{kind.__name__}.")
    defaults = vars(theirs())
    given = {field: value for field, value in vars(config).items() if value != defaults[field]}
    for field in given.keys() - kind.__dataclass_fields__.keys():
        raise ValueError(f"{name} sets {field}, which only Train has. Use trialhead.tune.{kind.__name__}.")
    return kind(**given)


@dataclass
class ResumeConfig:
    """What a restore does with each kind of trial: "resume" from its checkpoint, "restart" or "skip".

    Args:
        finished: For trials that ended without an error.
        unfinished: For trials that were waiting, running or paused.
        errored: For trials that failed.
    """

    class ResumeType(str, enum.Enum):
        RESUME = "resume"
        RESTART = "restart"
        SKIP = "skip"

    finished: str = ResumeType.SKIP
    unfinished: str = ResumeType.RESUME
    errored: str = ResumeType.SKIP

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_choice(name, value, ("resume", "restart", "skip"))

"""`tune.run`, the older entry point, on top of `Tuner`."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trialhead import _checkpoints as checkpoints
from trialhead._model.errors import TuneError
from trialhead.tune.checkpoint import Checkpoint
from trialhead.tune.config import (
    CheckpointConfig,
    FailureConfig,
    ResumeConfig,
    RunConfig,
    SyncConfig,
    TuneConfig,
)
from trialhead.tune.registry import get_trainable_cls
from trialhead.tune.trainable.util import WrappedFunction, is_class_trainable, with_resources
from trialhead.tune.tuner import Tuner

if TYPE_CHECKING:
    from trialhead.tune.analysis import ExperimentAnalysis
    from trialhead.tune.experiment import Trial

_RESUME_SUFFIXES = {
    "": ("resume", "skip"),
    "ERRORED": ("resume", "resume"),
    "RESTART_ERRORED": ("resume", "restart"),
    "ERRORED_ONLY": ("skip", "resume"),
    "RESTART_ERRORED_ONLY": ("skip", "restart"),
}


def run(
    run_or_experiment: Any,
    *,
    name: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    stop: Any = None,
    time_budget_s: float | timedelta | None = None,
    config: Mapping[str, Any] | None = None,
    resources_per_trial: Any = None,
    num_samples: int = 1,
    storage_path: str | os.PathLike[str] | None = None,
    storage_filesystem: Any = None,
    search_alg: Any = None,
    scheduler: Any = None,
    checkpoint_config: CheckpointConfig | Mapping[str, Any] | None = None,
    verbose: int | None = None,
    progress_reporter: Any = None,
    log_to_file: bool | str | Sequence[str] = False,
    trial_name_creator: Callable[[Trial], str] | None = None,
    trial_dirname_creator: Callable[[Trial], str] | None = None,
    sync_config: SyncConfig | None = None,
    export_formats: Sequence[str] | None = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    restore: str | os.PathLike[str] | checkpoints.Checkpoint | None = None,
    resume: bool | str | None = None,
    resume_config: ResumeConfig | None = None,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    callbacks: Sequence[Any] | None = None,
    max_concurrent_trials: int | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    chdir_to_trial_dir: bool | None = None,
    local_dir: None = None,
) -> ExperimentAnalysis:
    """Runs a sweep, and raises `TuneError` if a trial failed. New code should use `Tuner`.

    Args:
        run_or_experiment: A trainable, its registered name, or an `Experiment`.
        name: The run's folder in `storage_path`. By default, the trainable's name and the time.
        metric: The result key that ranks trials, such as "loss" or "eval/acc". Every report must have it.
        mode: "min" or "max": which way `metric` is better.
        stop: A dict of values that end a trial, a function of `(trial_id, result)`, or a `Stopper`.
        time_budget_s: Ends the sweep after this long, counted over all of its restores.
        config: The search space, as `Tuner`'s `param_space`.
        resources_per_trial: What each trial needs, as for `with_resources`.
        num_samples: How often to sample the space, or to run its whole grid. -1 has no end.
        storage_path: A folder or a URI. The default is `RAY_STORAGE`, or else `~/ray_results`.
        storage_filesystem: A pyarrow or fsspec filesystem that `storage_path` is on.
        search_alg: A `Searcher`, or its name, such as "auto". The default is grid and random search.
        scheduler: A `TrialScheduler`, or its name, such as "auto". By default no trial is stopped early.
        checkpoint_config: Which checkpoints are made and kept.
        verbose: How much progress is printed, from 0 to 3. The default is 2.
        progress_reporter: Prints progress in place of the built-in display.
        log_to_file: True writes `stdout` and `stderr` in each trial's folder. Or one or two file names.
        trial_name_creator: Gives a trial's name, from its `Trial`.
        trial_dirname_creator: Gives the name of a trial's folder, from its `Trial`.
        sync_config: Whether trials' own files are uploaded to remote storage.
        export_formats: Refused. Export from `save_checkpoint`, or from the best checkpoint.
        max_failures: How often each trial is retried. -1 is no limit.
        fail_fast: True ends the sweep at the first failure, and "raise" raises that failure.
        restore: A checkpoint that each trial starts from.
        resume: True goes on with the run of this name. "AUTO" does so if there is one.
        resume_config: Which of that run's trials go on, start over or are skipped.
        reuse_actors: Runs trial after trial in the same process, rather than each in a fresh one.
        raise_on_failed_trial: False returns the results even if trials failed.
        callbacks: `Callback` instances, which are called as trials start, report and end.
        max_concurrent_trials: The most trials that run at once. By default, all that fit.
        keep_checkpoints_num: Sets `CheckpointConfig.num_to_keep`.
        checkpoint_score_attr: The metric that ranks checkpoints. "min-loss" keeps the lowest "loss".
        checkpoint_freq: A class trainable saves every so many iterations.
        checkpoint_at_end: A class trainable saves when it ends.
        chdir_to_trial_dir: Refused. To stay in the launch folder, set `RAY_CHDIR_TO_TRIAL_DIR=0`.
        local_dir: Refused. Use `storage_path`.
    """
    arguments = dict(locals())
    from trialhead.tune.analysis import ExperimentAnalysis
    from trialhead.tune.experiment import Experiment

    if isinstance(experiment := arguments.pop("run_or_experiment"), Experiment):
        return run(experiment.run_identifier, **_merged(experiment.spec, arguments))
    if isinstance(experiment, (list, tuple)):
        raise TypeError("tune.run takes one trainable or Experiment. For a list, use tune.run_experiments.")
    if export_formats:
        raise ValueError(
            "export_formats is not supported. Export from save_checkpoint, or from the best checkpoint."
        )
    older_names = keep_checkpoints_num, checkpoint_score_attr, checkpoint_freq, checkpoint_at_end
    tuner = Tuner(
        _with_resources(run_or_experiment, resources_per_trial),
        param_space=config,
        tune_config=TuneConfig(
            *(mode, metric, search_alg, scheduler, num_samples, max_concurrent_trials, time_budget_s),
            *(reuse_actors, trial_name_creator, trial_dirname_creator, chdir_to_trial_dir),
        ),
        run_config=RunConfig(
            name,
            storage_path,
            storage_filesystem,
            FailureConfig(max_failures, fail_fast),
            _checkpoint_config(checkpoint_config, *older_names),
            sync_config,
            verbose,
            stop,
            callbacks,
            progress_reporter,
            log_to_file,
            local_dir,
        ),
    )
    if restore is not None:
        tuner._sweep.first_checkpoint = _existing_checkpoint(restore)
    if resume or resume_config:
        _resume(tuner, name, storage_path, storage_filesystem, resume, resume_config)
    tuner.fit()
    assert tuner._run
    analysis = ExperimentAnalysis._of(tuner._run)
    failed = [trial for trial in analysis.trials if trial.status == "ERROR"]
    if failed and raise_on_failed_trial and tuner._run.outcome == "finished":
        raise TuneError("Trials did not complete", failed)
    return analysis


def run_experiments(
    experiments: Any,
    scheduler: Any = None,
    verbose: int | None = None,
    progress_reporter: Any = None,
    resume: bool | str | None = None,
    resume_config: ResumeConfig | None = None,
    reuse_actors: bool = False,
    raise_on_failed_trial: bool = True,
    concurrent: bool = True,
    callbacks: Sequence[Any] | None = None,
) -> list[Trial]:
    """Runs several sweeps one after another, and returns all of their trials.

    Args:
        experiments: An `Experiment`, a list of them, or a dict of their arguments by name.
        scheduler: A `TrialScheduler`, of which each sweep gets a copy.
        verbose: How much progress is printed, from 0 to 3. The default is 2.
        progress_reporter: Prints progress in place of the built-in display.
        resume: True goes on with the run of this name. "AUTO" does so if there is one.
        resume_config: Which of that run's trials go on, start over or are skipped.
        reuse_actors: Runs trial after trial in the same process, rather than each in a fresh one.
        raise_on_failed_trial: False returns the results even if trials failed.
        concurrent: True only warns that the sweeps don't run at once.
        callbacks: `Callback` instances, which are called as trials start, report and end.
    """
    shared = {key: value for key, value in locals().items() if key not in ("experiments", "concurrent")}
    from trialhead.tune.experiment import Experiment

    listed: list[Any] = []
    for entry in experiments if isinstance(experiments, (list, tuple)) else [experiments]:
        is_dict = isinstance(entry, Mapping)
        listed += [Experiment.from_json(name, spec) for name, spec in entry.items()] if is_dict else [entry]
    for entry in listed:
        if not isinstance(entry, Experiment):
            raise TypeError(f"experiments has {entry!r}. Give tune.Experiment objects, or a dict by name.")
    if concurrent and len(listed) > 1:
        warnings.warn("The experiments run one after another. Pass concurrent=False to say so.", stacklevel=2)
    trials = []
    for experiment in listed:
        own = copy.deepcopy(scheduler) if len(listed) > 1 else scheduler
        trials += run(experiment, **{**shared, "scheduler": own}).trials
    return trials


def _merged(spec: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """An experiment's settings with those of `tune.run`. Neither may overrule the other."""
    defaults = run.__kwdefaults__ or {}
    stated = {key: value for key, value in spec.items() if not _same(value, defaults[key])}
    for key, value in stated.items():
        if not (_same(arguments[key], defaults[key]) or _same(arguments[key], value)):
            raise ValueError(f"{key} is given both to the Experiment and to tune.run. Keep one.")
    return {**arguments, **stated}


def _same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, (str, int)) and first == second)


def _with_resources(trainable: Any, resources: Any) -> Any:
    if resources is None:
        return trainable
    found = get_trainable_cls(trainable) if isinstance(trainable, str) else trainable
    # Wrapped first, so that the user's own function doesn't keep these resources for later runs.
    given = with_resources(found if is_class_trainable(found) else WrappedFunction(found, {}), resources)
    if isinstance(trainable, str):
        given.__name__ = trainable
    return given


def _checkpoint_config(given: Any, keep: int | None, score: str | None, frequency: int, at_end: bool) -> Any:
    config = RunConfig(checkpoint_config=CheckpointConfig(**given) if isinstance(given, Mapping) else given)
    assert config.checkpoint_config
    changes: dict[str, Any] = {
        "checkpoint_at_end": at_end or bool(config.checkpoint_config.checkpoint_at_end)
    }
    if keep is not None:
        changes["num_to_keep"] = keep
    if score is not None:
        changes["checkpoint_score_attribute"] = score.removeprefix("min-")
        if score.startswith("min-"):
            changes["checkpoint_score_order"] = "min"
    if frequency:
        changes["checkpoint_frequency"] = frequency
    return dataclasses.replace(config.checkpoint_config, **changes)


def _existing_checkpoint(path: str | os.PathLike[str] | checkpoints.Checkpoint) -> checkpoints.Checkpoint:
    if isinstance(path, checkpoints.Checkpoint):
        return path
    text = os.fspath(path)
    if "://" in text:
        return Checkpoint(text)
    if not os.path.isdir(os.path.expanduser(text)):
        raise ValueError(f"restore is {text!r}, which is not a folder. Give the path of a checkpoint.")
    return Checkpoint.from_directory(os.path.abspath(os.path.expanduser(text)))


def _resume(
    tuner: Tuner,
    name: str | None,
    storage_path: Any,
    filesystem: Any,
    resume: Any,
    config: ResumeConfig | None,
) -> None:
    from trialhead._history.ray_import import holds_ray_run
    from trialhead._journal import is_run
    from trialhead._setup.location import parent_storage

    how, _, suffix = resume.partition("+") if isinstance(resume, str) else ("AUTO", "", "")
    if how != "AUTO" or suffix not in _RESUME_SUFFIXES:
        suffixes = ", ".join(f"+{known}" for known in _RESUME_SUFFIXES if known)
        raise ValueError(f'resume is {resume!r}. Use True, or "AUTO" alone or with one of {suffixes}.')
    if suffix and config is not None:
        raise ValueError(f"resume is {resume!r}, and resume_config is given too. Keep one.")
    if name is None:
        raise ValueError("resume needs the name of the run to go on with. Pass name=.")
    storage = parent_storage(storage_path, filesystem).child(name)
    if resume is True or is_run(storage) or holds_ray_run(storage):
        unfinished, errored = _RESUME_SUFFIXES[suffix]
        path = os.path.join(os.fspath(storage_path), name) if filesystem else storage.uri
        tuner._go_on_from(path, filesystem, config or ResumeConfig(unfinished=unfinished, errored=errored))

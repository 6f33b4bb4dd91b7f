"""The settings of a training run, and its callbacks. Each setting is checked as it is made."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from trialhead._model.checks import check_choice, check_count, check_folder_name, check_seconds, check_type
from trialhead._model.metric_names import retention_of
from trialhead._model.resources import ACCELERATOR_LABEL, STRATEGIES, Request, Strategy, read_bundle, total
from trialhead._model.specs import Retention
from trialhead.train.errors import ControllerError

if TYPE_CHECKING:
    from trialhead._checkpoints import Checkpoint
    from trialhead.train.backend import BackendConfig


@dataclass(frozen=True)
class TrainRunContext:
    """The run's id and settings, as callbacks get them."""

    run_id: str
    run_config: RunConfig
    train_loop_config: Any
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    dataset_config: Any = None

    def get_run_config(self) -> RunConfig:
        return self.run_config


class _EarlierReport(NamedTuple):
    t: float
    step_s: float
    metrics: list[dict[str, Any]]
    checkpoint: Checkpoint | None


class UserCallback:
    """Hooks into a training run. Pass an instance in `RunConfig(callbacks=[...])`.

    It runs in the process that called `fit`. The workers wait for it, so keep it quick.
    """

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Called when every rank has reported.

        Args:
            run_context: The run's id and settings.
            metrics: What each rank reported, by rank.
            checkpoint: The stored checkpoint of this report, if it has one.
        """

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: dict[int, Exception]) -> None:
        """Called when an attempt has failed, whether or not it will be retried.

        Args:
            run_context: The run's id and settings.
            worker_exceptions: The error of each rank that failed.
        """

    def _before_redo(self, run_context: TrainRunContext, reports: int) -> None:
        """After a retry, the next report replaces so many of the latest."""

    def _after_resume(self, run_context: TrainRunContext, earlier: Iterable[_EarlierReport]) -> None:
        """The run goes on in a new attempt of the trial that began it. `earlier` leads to its checkpoint."""


def _call_hooks(context: TrainRunContext, hook: str, **arguments: Any) -> None:
    for callback in context.run_config.callbacks or ():
        try:
            getattr(callback, hook)(run_context=context, **arguments)
        except Exception as error:
            raise ControllerError(error) from error


def refuse(config: Any, **advice: str) -> None:
    """Ray raises `DeprecationWarning` for the arguments that V2 dropped, and so do we."""
    for name, instead in advice.items():
        if getattr(config, name) is not None:
            raise DeprecationWarning(
                f"{type(config).__name__}({name}=...) is not part of Train V2. {instead}"
            )


@dataclass
class ScalingConfig:
    """How many workers, and what each gets: 1 CPU, or with `use_gpu` 1 GPU.

    Args:
        trainer_resources: Refused. The driver needs none.
        num_workers: A count; `(min, max)` for as many as fit; or 0 to run in the caller and store nothing.
        use_gpu: Whether the workers ask for GPUs.
        resources_per_worker: Other amounts, such as `{"CPU": 4, "GPU": 0.5}`.
        placement_strategy: On a cluster: "PACK", "SPREAD", "STRICT_PACK" or "STRICT_SPREAD".
        accelerator_type: The kind of GPU that a worker's node must have, such as "A100".
        label_selector: The labels that a worker's node must have, or a list of them for each worker.
        use_tpu: Refused. TPUs are not supported.
        topology: Refused, as `use_tpu` is.
        elastic_resize_monitor_interval_s: How often an elastic run looks for room to grow.

    Example:
        >>> train.ScalingConfig(num_workers=4, use_gpu=True).total_resources
        {'GPU': 4.0}
    """

    trainer_resources: None = None
    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    label_selector: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None
    use_tpu: bool = False
    topology: str | None = None
    elastic_resize_monitor_interval_s: float = 60.0

    def __post_init__(self) -> None:
        refuse(self, trainer_resources="The driver needs none. Ask for the workers' in resources_per_worker.")
        if isinstance(self.num_workers, (tuple, list)):
            if len(self.num_workers) != 2:
                raise ValueError(f"num_workers is {self.num_workers!r}. Give a count, or (min, max).")
            check_count(
                "The largest num_workers", self.max_workers, check_count("num_workers", self.min_workers)
            )
        else:
            check_count("num_workers", self.num_workers, least=0)
        if self.use_tpu or self.topology:
            raise ValueError("use_tpu and topology are not supported. Use Ray Train's JaxTrainer for TPUs.")
        check_choice("use_gpu", self.use_gpu, (False, True))
        check_choice("placement_strategy", self.placement_strategy, STRATEGIES)
        if (interval := self.elastic_resize_monitor_interval_s) != 0:
            self.elastic_resize_monitor_interval_s = check_seconds(
                "elastic_resize_monitor_interval_s", interval
            )
        check_type("accelerator_type", self.accelerator_type, str, 'a name such as "A100"')
        several = isinstance(self.label_selector, (list, tuple))
        for selector in list(self.label_selector or ()) if several else [self.label_selector]:
            check_type("label_selector", selector, Mapping, "a dict of labels, or one for each worker")
        if self.use_gpu != ("GPU" in self._bundle()):
            raise ValueError(
                f"use_gpu is {self.use_gpu}, but resources_per_worker is {self.resources_per_worker}. "
                "Set use_gpu=True for workers that ask for a GPU, and only for those."
            )
        if isinstance(self.label_selector, (list, tuple)) and len(self.label_selector) != self.max_workers:
            raise ValueError(
                f"label_selector has {len(self.label_selector)} entries for {self.max_workers} workers. "
                "Give one for each worker, or a single dict for all."
            )

    @property
    def min_workers(self) -> int:
        """The fewest workers that an attempt starts with."""
        return self.num_workers[0] if isinstance(self.num_workers, (tuple, list)) else self.num_workers

    @property
    def max_workers(self) -> int:
        """The most workers that an attempt has."""
        return self.num_workers[1] if isinstance(self.num_workers, (tuple, list)) else self.num_workers

    @property
    def elasticity_enabled(self) -> bool:
        """Whether the number of workers may vary."""
        return self.min_workers != self.max_workers

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        """What each worker asks for besides CPUs and GPUs."""
        return {name: amount for name, amount in self._bundle().items() if name not in ("CPU", "GPU")}

    @property
    def num_cpus_per_worker(self) -> float:
        """The CPUs that each worker asks for."""
        return self._bundle().get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        """The GPUs that each worker asks for."""
        return self._bundle().get("GPU", 0)

    @property
    def total_resources(self) -> dict[str, float]:
        """What `max_workers` workers ask for together."""
        return total(self._request().bundles)

    def _bundle(self) -> dict[str, float]:
        check_type("resources_per_worker", self.resources_per_worker, Mapping, 'a dict such as {"CPU": 2}')
        asked = dict(self.resources_per_worker or {})
        named = {str(name).upper() for name in asked}
        kind = "GPU" if self.use_gpu else "CPU"
        return read_bundle(asked if kind in named else {kind: 1, **asked}, "resources_per_worker")

    def _request(self) -> Request:
        count, selector = int(self.max_workers), self.label_selector or {}
        selectors = [selector] * count if isinstance(selector, Mapping) else selector
        accelerator = {ACCELERATOR_LABEL: self.accelerator_type} if self.accelerator_type else {}
        labels = tuple({**(each or {}), **accelerator} for each in selectors)
        return Request(
            (self._bundle(),) * count,
            cast(Strategy, self.placement_strategy),
            at_least=int(self.min_workers) if self.min_workers < count else None,
            labels=labels if any(labels) else (),
        )


@dataclass
class FailureConfig:
    """How often a run is retried. A retry restarts all workers from the latest checkpoint. -1 is no limit.

    Args:
        max_failures: Retries after a rank raises, exits or is killed.
        fail_fast: Refused. `max_failures=0` already ends the run at the first error.
        controller_failure_limit: Retries after the workers fail to start.
        max_preemption_failures: Retries after a preemption notice.
        hang_timeout_s: Ends the workers once none has done any work for so long. That counts towards
            `max_failures`. A rank that computes, moves data or enters collectives is working.
    """

    max_failures: int = 0
    fail_fast: None = None
    controller_failure_limit: int = -1
    max_preemption_failures: int = -1
    hang_timeout_s: float | None = None

    def __post_init__(self) -> None:
        refuse(self, fail_fast="max_failures=0 already ends the run at the first error.")
        for name in ("max_failures", "controller_failure_limit", "max_preemption_failures"):
            check_count(name, getattr(self, name), least=0, special="no limit")
        if self.hang_timeout_s is not None:
            self.hang_timeout_s = check_seconds("hang_timeout_s", self.hang_timeout_s)


@dataclass
class CheckpointConfig:
    """Which checkpoints are kept. Every deletion is recorded with its reason.

    Args:
        num_to_keep: Keeps so many of the best by score, or else of the newest. The latest stays too.
        checkpoint_score_attribute: The metric that ranks them.
        checkpoint_score_order: "min" or "max". Unless it is set, the attribute's name decides: "val_loss" is
            minimised, and "accuracy" maximised. If the name doesn't say, the highest stay and the lowest too.
        checkpoint_frequency: Refused. The loop saves when it chooses, with `train.report`.
        checkpoint_at_end: Refused, as `checkpoint_frequency` is.
        max_total_bytes: Once the checkpoints take more, the oldest go. A number, or a size such as "20GB".
            The latest and the best always stay.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = None
    checkpoint_frequency: None = None
    checkpoint_at_end: None = None
    max_total_bytes: float | str | None = None

    def __post_init__(self) -> None:
        advice = "The loop saves when it chooses, with train.report(metrics, checkpoint=...)."
        refuse(self, checkpoint_frequency=advice, checkpoint_at_end=advice)
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep)
        check_type("checkpoint_score_attribute", self.checkpoint_score_attribute, str, "a metric's name")
        if self.checkpoint_score_order is not None:
            check_choice("checkpoint_score_order", self.checkpoint_score_order, ("min", "max"))
        self._retention()

    def _retention(self, order: str | None = None) -> Retention:
        attribute, order = self.checkpoint_score_attribute, self.checkpoint_score_order or order
        return retention_of(self.num_to_keep, attribute, order, max_total_bytes=self.max_total_bytes)


@dataclass
class LoggingConfig:
    """How much a training run logs.

    Args:
        log_level: The level of the `trialhead` logger in the workers. Above INFO, no progress is shown.
    """

    log_level: str = "INFO"

    def __post_init__(self) -> None:
        level: Any = self.log_level
        self.log_level = logging.getLevelName(level) if isinstance(level, int) else str(level).upper()
        check_choice("log_level", self.log_level, ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))


@dataclass
class RunConfig:
    """Where a run is stored. Using the same `storage_path` and `name` again resumes it.

    Args:
        name: The run's folder in `storage_path`. By default, each `fit()` makes a new one.
        storage_path: A folder or a URI. The default is `RAY_STORAGE`, or else `~/ray_results`.
        storage_filesystem: A pyarrow or fsspec filesystem that `storage_path` is on.
        failure_config: How often the run is retried.
        checkpoint_config: Which checkpoints are kept.
        callbacks: `UserCallback` instances, which are called after each report and failure.
        worker_runtime_env: `{"env_vars": {...}}` sets variables in the workers.
        logging_config: How much the run logs.
        sync_config: Refused. Put the files to keep in a checkpoint.
        verbose: Refused. Use `logging_config`.
        stop: Refused. Return from the training loop.
        progress_reporter: Refused. Use a `UserCallback`.
        log_to_file: Refused. Output is always kept: see `trialhead logs`.

    Example:
        >>> config = train.RunConfig(name="line", failure_config=train.FailureConfig(max_failures=2))
    """

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    callbacks: Sequence[UserCallback] | None = None
    worker_runtime_env: Mapping[str, Any] | None = None
    logging_config: LoggingConfig | None = None
    sync_config: None = None
    verbose: None = None
    stop: None = None
    progress_reporter: None = None
    log_to_file: None = None

    def __post_init__(self) -> None:
        for_tune = "For a Tuner, use tune.RunConfig."
        refuse(
            self,
            sync_config=f"Put the files to keep in a checkpoint. {for_tune}",
            verbose=f"Use logging_config=LoggingConfig(log_level=...). {for_tune}",
            stop=f"Return from the training loop. {for_tune}",
            progress_reporter=f"Use a UserCallback. {for_tune}",
            log_to_file=f"Output is always kept: see `trialhead logs`. {for_tune}",
        )
        if self.name is not None:
            check_folder_name("name", self.name)
        check_type("storage_path", self.storage_path, (str, os.PathLike), "a path or a URI")
        check_type("callbacks", self.callbacks, (list, tuple), "a list of callbacks")
        self.failure_config = self.failure_config or FailureConfig()
        self.checkpoint_config = self.checkpoint_config or CheckpointConfig()
        self.logging_config = self.logging_config or LoggingConfig()
        check_ours("failure_config", self.failure_config, FailureConfig)
        check_ours("checkpoint_config", self.checkpoint_config, CheckpointConfig)
        check_ours("logging_config", self.logging_config, LoggingConfig)
        for callback in self.callbacks or ():
            check_ours("A callback", callback, UserCallback)
        check_type("worker_runtime_env", self.worker_runtime_env, Mapping, 'a dict {"env_vars": {...}}')
        check_type("env_vars", (self.worker_runtime_env or {}).get("env_vars"), Mapping, "a dict of text")
        for key in (self.worker_runtime_env or {}).keys() - {"env_vars"}:
            raise ValueError(
                f"worker_runtime_env has {key!r}, and takes only env_vars. Pass that to "
                "trialhead.init(runtime_env=...)."
            )
        for name, value in self._env().items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise TypeError(f"worker_runtime_env's env_vars must map text to text, and {name!r} doesn't.")

    def _env(self) -> dict[str, str]:
        return dict((self.worker_runtime_env or {}).get("env_vars") or {})


def check_ours(name: str, value: Any, kind: type) -> None:
    """Refuses a value that is not of Train's class `kind`, such as Tune's class of the same name."""
    if not isinstance(value, kind):
        from_tune = " Tune's classes are for a Tuner." * ("tune" in type(value).__module__.split("."))
        raise ValueError(f"{name} is {value!r}. Give a trialhead.train.{kind.__name__}.{from_tune}")

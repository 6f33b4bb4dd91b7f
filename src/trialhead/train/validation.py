"""The settings for validating checkpoints apart from training, and the state of each checkpoint."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._model.checks import check_count, check_seconds, check_type
from trialhead._model.resources import Request, read_bundle

ValidationFn = Callable[..., Mapping[str, Any]]

_REMOTE_KWARGS = ("num_cpus", "num_gpus", "memory", "resources", "max_retries")


@dataclass
class ValidationTaskConfig:
    """The settings of one validation.

    Args:
        fn_kwargs: Passed by keyword to the validation function.
        timeout_s: The longest that it may run. None or -1 is no limit.
    """

    fn_kwargs: Mapping[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        check_type("fn_kwargs", self.fn_kwargs, Mapping, "a dict of keywords")
        if self.timeout_s not in (None, -1):
            self.timeout_s = check_seconds("timeout_s", self.timeout_s)


@dataclass
class ValidationConfig:
    """Scores the checkpoints that are reported with `validation=True`, each in a process of its own.

    Args:
        fn: Takes the checkpoint and any `fn_kwargs`, and returns metrics that join the checkpoint's.
        task_config: The defaults for each validation.
        ray_remote_kwargs: `num_cpus`, `num_gpus`, `memory`, `resources` and `max_retries`. By default a
            validation reserves nothing, and so never waits for training to end.
    """

    fn: ValidationFn
    task_config: ValidationTaskConfig | None = None
    ray_remote_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"fn is {self.fn!r}. Give a function of the checkpoint that returns metrics.")
        check_type("task_config", self.task_config, ValidationTaskConfig, "a ValidationTaskConfig")
        check_type("ray_remote_kwargs", self.ray_remote_kwargs, Mapping, 'a dict such as {"num_cpus": 1}')
        for key in (self.ray_remote_kwargs or {}).keys() - set(_REMOTE_KWARGS):
            raise ValueError(f"ray_remote_kwargs has {key!r}. It takes {', '.join(_REMOTE_KWARGS)}.")
        self._request()
        self._retries()

    def _request(self) -> Request:
        options = self.ray_remote_kwargs or {}
        names = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
        asked = {name: options[key] for key, name in names.items() if options.get(key) is not None}
        return Request((read_bundle({**asked, **(options.get("resources") or {})}, "ray_remote_kwargs"),))

    def _retries(self) -> int | None:
        given = (self.ray_remote_kwargs or {}).get("max_retries", 0)
        return None if check_count("max_retries", given, least=0, special="no limit") < 0 else int(given)


class CheckpointConsistencyMode(enum.Enum):
    """What `get_all_reported_checkpoints` waits for: uploads (COMMITTED), or validations too (VALIDATED)."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    """How a stored checkpoint's validation stands. COMMITTED means that none was asked for."""

    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"
    VALIDATION_FAILED = "VALIDATION_FAILED"


@dataclass
class ReportedCheckpoint:
    """A checkpoint that the run has kept.

    Args:
        checkpoint: Where it is stored.
        metrics: What was reported with it, and what its validation returned.
        status: How its validation stands.
    """

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus

"""Validating checkpoints apart from training, and asking how that stands."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trialhead._checkpoints import Checkpoint
from trialhead._model.bundles import read_bundle
from trialhead._model.checks import check_count, check_seconds, check_type
from trialhead._model.resources import Request

ValidationFn = Callable[..., Mapping[str, Any]]

_REMOTE_KWARGS = ("num_cpus", "num_gpus", "memory", "resources", "max_retries")


@dataclass
class ValidationTaskConfig:
    """`fn_kwargs` go to the validation function. A `timeout_s` of None or -1 is no limit."""

    fn_kwargs: Mapping[str, Any] | None = None
    timeout_s: float | None = None

    def __post_init__(self) -> None:
        check_type("fn_kwargs", self.fn_kwargs, Mapping, "a dict of keywords")
        if self.timeout_s not in (None, -1):
            self.timeout_s = check_seconds("timeout_s", self.timeout_s)


@dataclass
class ValidationConfig:
    """`fn(checkpoint, **fn_kwargs)` runs in a process of its own, and adds to the checkpoint's metrics.

    It takes no resources unless `ray_remote_kwargs` asks for some, so it never waits for training to end.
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
    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"
    VALIDATION_FAILED = "VALIDATION_FAILED"


@dataclass
class ReportedCheckpoint:
    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus

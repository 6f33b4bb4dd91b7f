"""Hooks into a training run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from trialhead.train.errors import ControllerError

if TYPE_CHECKING:
    from trialhead.checkpoints import Checkpoint
    from trialhead.train.backend import BackendConfig
    from trialhead.train.config import RunConfig, ScalingConfig


@dataclass(frozen=True)
class TrainRunContext:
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
    """Runs in the process that called `fit`. The workers wait for it, so keep it quick."""

    def after_report(
        self, run_context: TrainRunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Every rank has reported. `metrics` is a list by rank."""

    def after_exception(self, run_context: TrainRunContext, worker_exceptions: dict[int, Exception]) -> None:
        """An attempt has failed, whether or not it will be retried."""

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

"""Makes Lightning use the processes, ranks and devices that the run has set up already."""

from __future__ import annotations

import signal
import threading
from typing import Any

import torch

from trialhead.train.context import get_context
from trialhead.train.lightning._library import LightningEnvironment, pl
from trialhead.train.torch import get_device


class RayLightningEnvironment(LightningEnvironment):
    """Gives Lightning the run's ranks. Pass an instance in the trainer's `plugins`."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """Lightning works this out from `devices` and `num_nodes`, but the run decides it."""

    def set_global_rank(self, rank: int) -> None:
        """The run decides this too."""

    def teardown(self) -> None:
        """Keeps the environment variables, for a second `fit` or a `test`."""


class _OnWorkers:
    def setup_environment(self) -> None:
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        super().setup_environment()  # type: ignore[misc]

    def _take_sigterm_back(self) -> None:
        """Puts our SIGTERM handler back. Lightning's starts a broadcast that the other ranks never join."""
        if callable(self._on_sigterm) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    # The first hooks after Lightning has set its handler. They do nothing in the strategies we build on.
    on_train_start = on_validation_start = on_test_start = on_predict_start = _take_sigterm_back

    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        context = get_context()
        return {"num_replicas": context.get_world_size(), "rank": context.get_world_rank()}


class RayDDPStrategy(_OnWorkers, pl.strategies.DDPStrategy):
    """Lightning's `DDPStrategy`, with the same arguments, on the run's workers."""


class RayFSDPStrategy(_OnWorkers, pl.strategies.FSDPStrategy):
    """Lightning's `FSDPStrategy`, with the same arguments, on the run's workers. It needs GPUs."""

    def setup_environment(self) -> None:
        if self.root_device.type == "cpu":
            raise RuntimeError("FSDP needs GPUs. Give ScalingConfig(use_gpu=True), or use RayDDPStrategy.")
        super().setup_environment()


class RayDeepSpeedStrategy(_OnWorkers, pl.strategies.DeepSpeedStrategy):
    """Lightning's `DeepSpeedStrategy`, with the same arguments, on the run's workers."""


def prepare_trainer(trainer: pl.Trainer) -> pl.Trainer:
    """Returns the trainer, after checking that it will use the run's workers and start none of its own.

    Args:
        trainer: A Lightning trainer with one of this module's strategies, and `RayLightningEnvironment`.
    """
    if not isinstance(trainer.strategy, (RayDDPStrategy, RayFSDPStrategy, RayDeepSpeedStrategy)):
        raise RuntimeError(
            f"The trainer's strategy is {type(trainer.strategy).__name__}. Give it "
            "strategy=RayDDPStrategy(), RayFSDPStrategy() or RayDeepSpeedStrategy()."
        )
    if not isinstance(environment := trainer.strategy.cluster_environment, RayLightningEnvironment):
        raise RuntimeError(
            f"The trainer's environment is {type(environment).__name__}. Give it "
            "plugins=[RayLightningEnvironment()]."
        )
    return trainer

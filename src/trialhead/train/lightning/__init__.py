"""Runs a Lightning `Trainer` on the workers of a `TorchTrainer`."""

from trialhead.train.lightning.callback import RayTrainReportCallback
from trialhead.train.lightning.strategies import (
    RayDDPStrategy,
    RayDeepSpeedStrategy,
    RayFSDPStrategy,
    RayLightningEnvironment,
    prepare_trainer,
)

__all__ = [
    "RayDDPStrategy", "RayDeepSpeedStrategy", "RayFSDPStrategy", "RayLightningEnvironment",
    "RayTrainReportCallback", "prepare_trainer",
]  # fmt: skip

"""Distributed training with PyTorch."""

from trialhead._model.errors import MissingExtraError

try:
    from trialhead.train.torch.prepare import (
        accelerate,
        backward,
        enable_reproducibility,
        prepare_data_loader,
        prepare_model,
        prepare_optimizer,
    )
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise MissingExtraError("trialhead.train.torch", "torch", "torch") from None

from trialhead.train._devices import get_device, get_devices
from trialhead.train.torch.config import TorchConfig
from trialhead.train.torch.trainer import TorchTrainer

__all__ = [
    "TorchConfig", "TorchTrainer", "accelerate", "backward", "enable_reproducibility", "get_device",
    "get_devices", "prepare_data_loader", "prepare_model", "prepare_optimizer",
]  # fmt: skip

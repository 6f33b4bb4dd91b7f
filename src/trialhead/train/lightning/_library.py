"""Lightning is published under two names. As in Ray, `lightning` wins when both are installed."""

import importlib.util
from typing import TYPE_CHECKING

from trialhead._model.errors import MissingExtraError

if TYPE_CHECKING or importlib.util.find_spec("lightning"):
    import lightning.pytorch as pl
    from lightning.fabric.plugins.environments.lightning import LightningEnvironment
    from lightning.fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
elif importlib.util.find_spec("pytorch_lightning"):
    import pytorch_lightning as pl
    from lightning_fabric.plugins.environments.lightning import LightningEnvironment
    from lightning_fabric.utilities.data import _set_sampler_epoch as set_sampler_epoch
else:
    raise MissingExtraError("The Lightning integration", "lightning")

__all__ = ["LightningEnvironment", "pl", "set_sampler_epoch"]

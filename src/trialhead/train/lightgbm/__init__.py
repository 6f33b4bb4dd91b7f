"""Distributed training with LightGBM."""

from trialhead.train._frameworks import require
from trialhead.train.lightgbm.callback import RayTrainReportCallback
from trialhead.train.lightgbm.config import LightGBMConfig, get_network_params
from trialhead.train.lightgbm.trainer import (
    LightGBMTrainer,
    normalize_pandas_for_lightgbm,
)

__all__ = [
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]

require(__name__, "lightgbm")

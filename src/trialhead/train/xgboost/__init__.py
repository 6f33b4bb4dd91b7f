"""Distributed training with XGBoost."""

from typing import TYPE_CHECKING

from trialhead._model.lazy import lazy_exports
from trialhead.train._frameworks import require
from trialhead.train.xgboost.config import XGBoostConfig
from trialhead.train.xgboost.trainer import XGBoostTrainer

if TYPE_CHECKING:
    from trialhead.train.xgboost.callback import RayTrainReportCallback

__all__ = ["RayTrainReportCallback", "XGBoostConfig", "XGBoostTrainer"]

require(__name__, "xgboost")
__getattr__, __dir__ = lazy_exports(__name__, {".callback": "RayTrainReportCallback"})

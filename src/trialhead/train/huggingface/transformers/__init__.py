"""Runs a Transformers `Trainer` on the workers of a `TorchTrainer`."""

from trialhead._model.errors import MissingExtraError

try:
    from trialhead.train.huggingface.transformers.callback import RayTrainReportCallback
    from trialhead.train.huggingface.transformers.prepare import prepare_trainer
except ModuleNotFoundError as error:
    if error.name not in ("transformers", "accelerate"):
        raise
    raise MissingExtraError(__name__, error.name) from None

__all__ = ["RayTrainReportCallback", "prepare_trainer"]

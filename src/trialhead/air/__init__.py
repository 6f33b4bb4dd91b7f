"""The names that older Ray scripts import from `ray.air`."""

from trialhead._model.lazy import lazy_exports

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "trialhead.tune": "CheckpointConfig FailureConfig Result RunConfig",
        "trialhead.train": "Checkpoint ScalingConfig",
    },
)

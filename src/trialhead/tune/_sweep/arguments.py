"""What a `Tuner` was given. It imports little, so that `fit` can start the template before the rest loads."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from trialhead._checkpoints.checkpoint import Checkpoint
from trialhead._model.errors import TuneError
from trialhead.tune.config import ResumeConfig, RunConfig, TuneConfig
from trialhead.tune.registry import get_trainable_cls
from trialhead.tune.trainable.util import WrappedFunction, call_problem, is_class_trainable

if TYPE_CHECKING:
    from trialhead._history import History
    from trialhead._history.parents import Origin
    from trialhead.tune.confirm import Confirm

_TRAINER_ADVICE = """A trainer can't be given to Tuner. Build it inside a function, which gets each config:

    from trialhead.tune.integration.ray_train import TuneReportCallback

    def trainable(config):
        {kind}(
            train_loop,
            train_loop_config=config,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(
                name=f"train-{{tune.get_context().get_trial_id()}}", callbacks=[TuneReportCallback()]
            ),
        ).fit()

    tune.Tuner(trainable, param_space=...).fit()"""


def checked_trainable(given: Any) -> Any:
    trainable = get_trainable_cls(given) if isinstance(given, str) else given
    if is_class_trainable(trainable):
        return trainable
    if type(trainable).__name__.endswith("Trainer") and hasattr(trainable, "fit"):
        raise TuneError(_TRAINER_ADVICE.format(kind=type(trainable).__name__))
    if not callable(trainable) or isinstance(trainable, type):
        raise TuneError(
            f"The trainable is {trainable!r}. Give a function of the config, a subclass of tune.Trainable, "
            "or a registered name."
        )
    wrapped = trainable if isinstance(trainable, WrappedFunction) else WrappedFunction(trainable, {})
    if inspect.iscoroutinefunction(wrapped.function) or inspect.isasyncgenfunction(wrapped.function):
        raise ValueError(f"{wrapped.__name__} is async. Wrap it in a plain function that calls asyncio.run.")
    if problem := call_problem(wrapped.function, {}, **wrapped.parameters):
        raise ValueError(
            f"{wrapped.__name__} can't be called with a config ({problem}). A trainable takes the "
            "config first, and any other arguments from tune.with_parameters."
        )
    return trainable


class Sweep(Struct):
    trainable: Any
    param_space: dict[str, Any] | None = None
    tune_config: TuneConfig | None = None
    run_config: RunConfig | None = None
    first_checkpoint: Checkpoint | None = None
    # For a restore. What isn't given above then comes from the stored run.
    stored: History | None = None
    resume: ResumeConfig | None = None
    num_samples: int | None = None
    confirm: Confirm | None = None
    origins: list[Origin] = []  # Of `continue_from`.

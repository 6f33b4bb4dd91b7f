"""Trainables by name."""

from __future__ import annotations

from typing import Any, NoReturn

from trialhead._model.errors import TuneError

_TRAINABLES: dict[str, Any] = {}


def register_trainable(name: str, trainable: Any, warn: bool = True) -> None:
    """Lets a `Tuner` in this process take `name` in place of the trainable.

    Args:
        name: The name, which replaces any earlier registration of it.
        trainable: A function of the config, or a `Trainable` subclass.
        warn: Accepted for Ray's scripts. Nothing here warns.
    """
    if not callable(trainable):
        raise TypeError(
            f"register_trainable got {trainable!r}. Give a function or a tune.Trainable subclass."
        )
    _TRAINABLES[name] = trainable


def get_trainable_cls(trainable_name: str) -> Any:
    if trainable_name not in _TRAINABLES:
        raise TuneError(
            f"No trainable is registered as {trainable_name!r} (known: {', '.join(_TRAINABLES) or 'none'}). "
            "Call tune.register_trainable first. RLlib's algorithms are not part of trialhead."
        )
    return _TRAINABLES[trainable_name]


def register_env(name: str, env_creator: Any) -> NoReturn:
    raise NotImplementedError(
        f"register_env serves RLlib, which is not part of trialhead. Create {name!r} inside your trainable."
    )

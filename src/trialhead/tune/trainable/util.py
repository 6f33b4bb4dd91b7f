"""`with_parameters` and `with_resources`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from trialhead.tune.execution.placement_groups import request_from
from trialhead.tune.trainable.trainable import Trainable


class WrappedFunction:
    """A trainable function with the data and resources that it was given."""

    def __init__(self, function: Any, parameters: dict[str, Any], resources: Any = None) -> None:
        inner = function if isinstance(function, WrappedFunction) else None
        self.function: Callable[..., Any] = inner.function if inner else function
        self.parameters: dict[str, Any] = {**inner.parameters, **parameters} if inner else parameters
        self.resources: Any = inner.resources if inner and resources is None else resources
        named = self.function.func if isinstance(self.function, functools.partial) else self.function
        self.__name__ = getattr(named, "__name__", type(named).__name__)

    def __call__(self, config: dict[str, Any], **more: Any) -> Any:
        return self.function(config, **self.parameters, **more)


def is_class_trainable(trainable: Any) -> bool:
    return isinstance(trainable, type) and issubclass(trainable, Trainable)


def call_problem(function: Any, /, *arguments: Any, **keywords: Any) -> str | None:
    """Why the function's signature rules out that call, or None if it allows it."""
    import inspect

    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    except ValueError:  # Some built-in callables have no signature.
        pass
    return None


def with_parameters(trainable: Any, **kwargs: Any) -> Any:
    """Returns a trainable that is given large objects, which are kept out of its config.

    They are serialised once. Arrays and tensors are mapped by each trial, not copied for each.

    Args:
        trainable: A function or a `Trainable` subclass.
        kwargs: Passed by keyword to the function, or to `setup`, after the config.

    Example:
        >>> trainable = tune.with_parameters(lambda config, rows: {"rows": len(rows)}, rows=range(1000))
        >>> trainable({})
        {'rows': 1000}
    """
    _check_trainable(trainable, "with_parameters")
    if not is_class_trainable(trainable):
        return WrappedFunction(trainable, kwargs)
    # A missing argument may yet come from another with_parameters around this one.
    if "unexpected" in (problem := call_problem(trainable.setup, None, {}, **kwargs) or ""):
        raise ValueError(f"{trainable.__name__}.setup {problem}. Add it there, after the config.")

    def setup(self: Any, config: dict[str, Any], **more: Any) -> None:
        trainable.setup(self, config, **kwargs, **more)

    return _subclass(trainable, setup=setup)


def with_resources(trainable: Any, resources: Any) -> Any:
    """Returns a trainable whose trials each reserve these resources. That decides how many run at once.

    Args:
        trainable: A function or a `Trainable` subclass.
        resources: A dict with "cpu", "gpu", "memory" in bytes or a custom resource; a
            `PlacementGroupFactory`; or a function of the config that returns either.

    Example:
        >>> trainable = tune.with_resources(lambda config: {"loss": 0.5}, {"cpu": 2, "gpu": 0.5})
    """
    _check_trainable(trainable, "with_resources")
    if not callable(resources):
        request_from(resources)
    if is_class_trainable(trainable):

        def default_resource_request(cls: Any, config: dict[str, Any]) -> Any:
            return resources(config) if callable(resources) else resources

        return _subclass(trainable, default_resource_request=classmethod(default_resource_request))
    if isinstance(trainable, types.FunctionType):  # Scripts written for Ray may drop the return value.
        trainable.__dict__["_resources"] = resources
    return WrappedFunction(trainable, {}, resources)


def resources_of(trainable: Any, config: dict[str, Any]) -> Any:
    """What the trainable asks for with this config. None if it doesn't say."""
    if is_class_trainable(trainable):
        return trainable.default_resource_request(config)
    resources = None
    if isinstance(trainable, WrappedFunction):
        resources, trainable = trainable.resources, trainable.function
    if resources is None:
        resources = getattr(trainable, "_resources", None)
    return resources(config) if callable(resources) else resources


def _subclass(trainable: type, **members: Any) -> type:
    return type(trainable.__name__, (trainable,), {"__module__": __name__, **members})


def _check_trainable(trainable: Any, wrapper: str) -> None:
    if not callable(trainable) or (isinstance(trainable, type) and not is_class_trainable(trainable)):
        raise ValueError(f"{wrapper} got {trainable!r}. Give it a function, or a subclass of tune.Trainable.")

"""The stopper contract, and the stoppers that only wrap others."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

from trialhead._model.rebuildable import Rebuildable


class Stopper(Rebuildable):
    """Override `__call__` to stop single trials, `stop_all` to stop the run, or both.

    Example:
        >>> class Diverged(tune.Stopper):
        ...     def __call__(self, trial_id, result):
        ...         return result["loss"] > 100
        >>> config = tune.RunConfig(stop=Diverged())
    """

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether this trial should end with this result.

        Args:
            trial_id: The trial that has reported.
            result: What it reported, with the keys that Tune adds.
        """
        return False

    def stop_all(self) -> bool:
        """Whether every trial should end now."""
        return False

    def _describe(self) -> str:
        """The phrase that names this stopper in a trial's reason for ending."""
        return type(self).__name__


class NoopStopper(Stopper):
    """Never stops anything."""


class FunctionStopper(Stopper):
    """Stops a trial when a function says so.

    Args:
        function: Takes `(trial_id, result)`, and returns True to stop that trial.
    """

    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        if not self.is_valid_function(function):
            raise ValueError(f"FunctionStopper got {function!r}. Give a function of (trial_id, result).")
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(self._function(trial_id, result))

    def _describe(self) -> str:
        return f"FunctionStopper({getattr(self._function, '__name__', type(self._function).__name__)})"

    @classmethod
    def is_valid_function(cls, fn: object) -> bool:
        """Whether this class can wrap `fn`.

        Args:
            fn: Any object. A `Stopper` is not valid, and a subclass of it raises.
        """
        if isinstance(fn, type) and issubclass(fn, Stopper):
            raise ValueError(f"{fn.__name__} is a stopper class. Give an instance: {fn.__name__}(...).")
        return callable(fn) and not isinstance(fn, Stopper)


class CombinedStopper(Stopper):
    """Stops a trial, or the run, when any of several stoppers does.

    Args:
        stoppers: Asked in this order, until one says to stop.
    """

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            if not isinstance(stopper, Stopper):
                raise ValueError(
                    f"CombinedStopper got {stopper!r}. Give Stopper instances as separate arguments, "
                    "and wrap a function in FunctionStopper."
                )
        self._stoppers = stoppers
        self._fired: Stopper | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._any(lambda stopper: stopper(trial_id, result))

    def stop_all(self) -> bool:
        return self._any(lambda stopper: stopper.stop_all())

    def _describe(self) -> str:
        """The member that fired last, or all of them if none has."""
        if self._fired is not None:
            return self._fired._describe()
        return f"CombinedStopper({', '.join(stopper._describe() for stopper in self._stoppers)})"

    def _any(self, fires: Callable[[Stopper], bool]) -> bool:
        for stopper in self._stoppers:
            if fires(stopper):
                self._fired = stopper
                return True
        return False


def is_number(value: object) -> bool:
    return isinstance(value, Real)

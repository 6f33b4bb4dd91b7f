"""A failure in the journal, as an exception that a caller can catch by the user's own class."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import TYPE_CHECKING, Any

from trialhead._journal.objects import try_pickle
from trialhead._model.errors import TrialheadError
from trialhead._model.specs import Failure

if TYPE_CHECKING:
    from trialhead._core.state import Job
    from trialhead._history.history import History


class TrialError(TrialheadError):
    """Why a trial or worker failed. If the user's code raised, this is also an instance of that class.

    `failure` has the recorded facts, and `cause` the original exception if it could be brought back.
    """

    def __init__(self, failure: Failure, cause: BaseException | None = None) -> None:
        Exception.__init__(self, failure.message)
        self.failure, self.cause = failure, cause
        self._recorded = (failure, cause)  # The user's class may have its own `failure` or `cause`.

    def __str__(self) -> str:
        return self._recorded[0].full_text()

    def __repr__(self) -> str:
        return f"TrialError({self._recorded[0].message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        failure, cause = self._recorded
        return _unpickle, (failure, None if cause is None else try_pickle(cause))


def error_of(run: History, failure: Failure) -> Exception:
    """This may unpickle, but it never imports a module on the journal's word."""
    return _build(failure, run.objects.revive(failure.facts.get("error")))


def final_failure(job: Job) -> Failure | None:
    """What made the job fail, also where no attempt was to blame."""
    if job.status != "ERROR":
        return None
    return job.failure or Failure("controller", str(job.reason or "It failed for an unrecorded reason."))


def _unpickle(failure: Failure, pickled: bytes | None) -> Exception:
    cause = None
    with contextlib.suppress(Exception):  # Its class is gone, or can't be rebuilt: the text still tells.
        cause = pickle.loads(pickled) if pickled else None
    return _build(failure, cause)


def _build(failure: Failure, found: object) -> Exception:
    cause = found if isinstance(found, BaseException) else None
    for kind in type(cause).__mro__ if cause is not None else _imported_classes(failure):
        if not issubclass(kind, Exception) or kind is Exception:
            continue  # Raising a result's error must never look like an exit or a Ctrl-C.
        with contextlib.suppress(Exception):  # Some classes can't be subclassed; one of their bases can.
            return _instance_of(kind, failure, cause)
    return TrialError(failure, cause)


def _imported_classes(failure: Failure) -> Iterator[type]:
    for entry in failure.error_types:
        module, _, qualified_name = entry.partition(":")
        found: object = sys.modules.get(module)
        for name in qualified_name.split("."):
            found = getattr(found, "__dict__", {}).get(name)  # A module's `__getattr__` might import.
        if isinstance(found, type):
            yield found


@functools.lru_cache(maxsize=256)
def _combined(kind: type) -> type[TrialError]:
    if issubclass(kind, TrialError):
        return kind
    return type(f"TrialError({kind.__name__})", (TrialError, kind), {"__module__": __name__})


def _instance_of(kind: type, failure: Failure, cause: BaseException | None) -> Exception:
    """Built without the user's constructor, whose arguments we can't know."""
    args = cause.args if cause is not None else (failure.error_text,)
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    error: TrialError = builtin.__new__(_combined(kind), *args)
    BaseException.__init__(error, *args)
    error.__dict__.update(failure=failure, cause=cause)
    if cause is not None:
        error.__dict__.update(vars(cause))
        for base in kind.__mro__:
            for member in vars(base).values():
                if isinstance(member, MemberDescriptorType):  # Such as `errno` and `filename`.
                    with contextlib.suppress(AttributeError, TypeError):
                        member.__set__(error, member.__get__(cause))
    error.__dict__["_recorded"] = (failure, cause)
    return error

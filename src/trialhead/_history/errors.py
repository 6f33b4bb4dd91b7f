"""A failure in the journal: its kind, and an exception that a caller can catch by the user's own class."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, Literal, NamedTuple, Protocol

from trialhead._core.state import Job
from trialhead._journal.objects import Objects, try_pickle
from trialhead._model.errors import TrialheadError
from trialhead._model.gpu_errors import ran_out_of_gpu_memory
from trialhead._model.specs import Failure

FailureKind = Literal[
    "memory", "gpu-memory", "start", "mismatch", "hang", "storage", "infeasible", "preemption", "error"
]

MAX_MESSAGE = 200
_KINDS_OF_ERRORS: dict[str, FailureKind] = {
    "MemoryError": "memory",
    "OutOfMemoryError": "memory",
    "StorageError": "storage",
    "StorageNotSharedError": "storage",
    "InfeasibleRequestError": "infeasible",
}
_KINDS_OF_CAUSES: dict[str, FailureKind] = {
    "memory": "memory",
    "start": "start",
    "mismatch": "mismatch",
    "preemption": "preemption",
}


class FailureDigest(NamedTuple):
    """Enough to count and group a failure without loading its job."""

    attempt: int  # Index into the job's attempts.
    kind: FailureKind | None  # None where no attempt was to blame.
    signature: tuple[str, ...]
    is_final: bool
    message: str = ""  # The first line of an exception that the user's code raised.


class _HasObjects(Protocol):
    objects: Objects


class TrialError(TrialheadError):
    """Why a trial or worker failed. If the user's code raised, this is also an instance of that class.

    Args:
        failure: The recorded facts.
        cause: The original exception, if it could be loaded.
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


def error_of(run: _HasObjects, failure: Failure) -> Exception:
    """This may unpickle, but it never imports a module on the journal's word."""
    return _build(failure, run.objects.revive(failure.facts.get("error")))


def final_failure(job: Job) -> Failure | None:
    """What made the job fail, also where no attempt was to blame."""
    if job.status != "ERROR":
        return None
    return job.failure or Failure("controller", str(job.reason or "It failed for an unrecorded reason."))


def failures_of(job: Job) -> tuple[FailureDigest, ...]:
    failed = [(at, attempt.failure) for at, attempt in enumerate(job.attempts) if attempt.failure]
    last = failed[-1][0] if job.failure else None
    digests = [_digest(at, it, at == last) for at, it in failed]
    if job.failure is None and (final := final_failure(job)):
        digests.append(FailureDigest(-1, None, final.signature(), True))
    return tuple(digests)


def _digest(attempt: int, failure: Failure, is_final: bool) -> FailureDigest:
    kind = _kind_of(failure)
    is_raised = kind == "error" and failure.error_types
    message = failure.message.strip().partition("\n")[0][:MAX_MESSAGE] if is_raised else ""
    return FailureDigest(attempt, kind, failure.signature(), is_final, message)


def type_names(failure: Failure) -> list[str]:
    return [entry.rpartition(":")[2] for entry in failure.error_types]


def _kind_of(failure: Failure) -> FailureKind:
    if ran_out_of_gpu_memory(failure):
        return "gpu-memory"
    if failure.cause != "preemption":
        for name in type_names(failure):
            if name in _KINDS_OF_ERRORS:
                return _KINDS_OF_ERRORS[name]
        if "hang" in failure.facts:
            return "hang"
    return "mismatch" if "late" in failure.facts else _KINDS_OF_CAUSES.get(failure.cause, "error")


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

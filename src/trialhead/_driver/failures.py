"""Failures that no exception tells of: a worker's death, an oversized return value, broken storage."""

from __future__ import annotations

import os
import signal

from trialhead._core.state import Job
from trialhead._engines.protocol import Exit
from trialhead._journal import codec
from trialhead._model import events as ev
from trialhead._model.specs import LAST_OUTPUT, Cause, Failure
from trialhead._model.units import format_bytes
from trialhead._model.values import Values
from trialhead._storage import Storage, StorageError
from trialhead._storage.errors import kind_of_os_error

MAX_RETURNED_BYTES = 100_000_000  # The rest of a journal record is left for the errors of other ranks.
_BREAKDOWNS = ("full", "denied", "unavailable", "credentials", "bucket")
_HINTS = {
    signal.SIGSEGV: "That is a crash in native code. Set PYTHONFAULTHANDLER=1 to see where it happens.",
    signal.SIGBUS: "That often means /dev/shm is full. Give it more room, or use fewer data loader workers.",
    signal.SIGKILL: "trialhead did not send it, and the kernel reported no out-of-memory kill.",
}


def describe_death(exit: Exit, who: str, rank: int, was_ready: bool, last_output: str) -> Failure:
    cause: Cause = exit.cause or ("worker" if was_ready else "start")
    hint = ""
    if exit.code is None:
        message = f"{who} was lost." if not exit.detail else f"{who} was lost. {exit.detail}"
    elif exit.code < 0:
        number = -exit.code
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        message = f"{who} was killed by {name}."
        hint = "" if exit.cause else next((text for known, text in _HINTS.items() if known == number), "")
    else:
        message = f"{who} exited with status {exit.code} before its function returned."
    if last_output.strip():
        hint = f"{hint}\n{LAST_OUTPUT}\n{last_output.rstrip()}".lstrip()
    return Failure(cause, message, rank, hint=hint, exit_code=exit.code)


def refusal_of(returned: Values) -> Failure | None:
    """A return value is stored with its attempt's end, which the journal must never refuse."""
    size = len(codec.encode(ev.AttemptEnded(0.0, "", returned=returned)))
    if size <= MAX_RETURNED_BYTES:
        return None
    message = (
        f"The function's return value takes {format_bytes(size)}, and the limit is "
        f"{format_bytes(MAX_RETURNED_BYTES)}. Save large values in a checkpoint instead."
    )
    return Failure("worker", message)


def storage_breakdown(failure: Failure, storage: Storage, job: Job) -> StorageError | None:
    if "storage" in failure.facts:
        error = StorageError(*failure.facts["storage"])
        if error.uri.startswith(storage.uri.partition("?")[0] + "/") and error.kind in _BREAKDOWNS:
            return error
    if storage.local_root is None:
        return None
    # A job works inside the run's folder, and its own writes can fail with any error. So we try one.
    import tempfile

    folder = os.path.join(storage.local_root, job.folder or "work")
    folder = folder if os.path.isdir(folder) else storage.local_root
    try:
        with tempfile.TemporaryFile(buffering=0, dir=folder) as file:
            file.write(b"\0" * 8192)
    except OSError as refusal:
        if (kind := kind_of_os_error(refusal)) in _BREAKDOWNS:
            return StorageError("write", folder, kind, refusal.strerror or "")
    return None

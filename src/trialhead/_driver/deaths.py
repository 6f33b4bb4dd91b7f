"""Says what a worker's exit means, when it left no exception."""

from __future__ import annotations

import signal

from trialhead._engines.protocol import Exit
from trialhead._model.specs import LAST_OUTPUT, Cause, Failure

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

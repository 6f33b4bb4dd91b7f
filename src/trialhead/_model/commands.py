"""What a policy can ask the driver to do. None of this is stored: the driver journals what it did."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct

from trialhead._model.resources import Request, Slot
from trialhead._model.specs import ConfirmedLeader, Parent, Reason, Severity
from trialhead._model.values import Values

Caller = tuple[int, int]  # A worker that waits for an answer, and its call's id.


class Command(Struct):
    pass


Commands = Iterable[Command]

# Jobs


class Submit(Command):
    job: str
    name: str
    folder: str
    request: Request
    config: Values = {}
    varied: Values = {}
    tag: str = ""
    suggestion: Values | None = None
    parent: Parent | None = None
    if_too_large: str = ""  # The error's text, should the journal refuse it.


class Stop(Command):
    job: str
    reason: Reason
    save: bool = False  # If it is at a report, it saves a checkpoint first.
    cancel: bool = False  # If it never started, it is left out of the results.


class Pause(Command):
    """A running job ends its attempt at its next report."""

    job: str
    reason: Reason


class Save(Command):
    """A job that is at a report saves a checkpoint before it goes on or ends."""

    job: str


class Clone(Command):
    """The job's next attempt gets this config, and starts from this checkpoint."""

    job: str
    reason: Reason
    config: Values
    checkpoint: int


class Reconfigure(Command):
    job: str
    reason: Reason
    config: Values
    request: Request | None = None


class Resize(Command):
    job: str
    reason: Reason
    request: Request


class Restart(Command):
    """The job's attempt ends at its next checkpoint, and another follows."""

    job: str
    reason: Reason


class Reopen(Command):
    job: str
    reason: Reason
    from_scratch: bool = False


class Validate(Command):
    checkpoint: int
    outcome: Literal["validated", "failed", "timeout"]
    metrics: Values = {}
    error: str = ""


class Reply(Command):
    caller: Caller
    answer: object


class Block(Command):
    """The ranks in these slots wait for another job. An outer run needs to know, to see a deadlock."""

    slots: tuple[Slot, ...]


# The run


class EndSearch(Command):
    reason: Reason


class DeclareIdle(Command):
    """Nothing runs and nothing can be added. The scheduler hears of it from the journal."""


class PlanConfirmation(Command):
    leaders: tuple[str, ...]
    seeds: tuple[int, ...]


class Conclude(Command):
    """Records the verdict on the leaders, which decides whose checkpoints stay."""

    leaders: tuple[ConfirmedLeader, ...]


class SaveState(Command):
    plugin: str
    state: Values


class Note(Command):
    """Tells the user, once however often it is asked."""

    severity: Severity
    kind: str
    message: str
    job: str | None = None
    facts: Values = {}


class WriteFile(Command):
    name: str  # In the run's folder.
    text: str
    append: bool = False


class Call(Command):
    """Calls the user's code once all that is recorded has been written."""

    function: Callable[[], object]
    durably: bool = False  # On an object store too.


class Abort(Command):
    """Ends the run, and raises this from `fit`."""

    error: Exception

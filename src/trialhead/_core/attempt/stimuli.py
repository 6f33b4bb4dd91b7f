"""What can happen to an attempt."""

from __future__ import annotations

import math
from typing import Any

from msgspec import Struct

from trialhead._model.messages import Verdict
from trialhead._model.specs import Failure, Reason

Calls = list[tuple[int, int]]  # Ranks that wait for an answer, each with its call's id.


class Stimulus(Struct, gc=False):
    pass


# From the workers


class Received(Stimulus):
    rank: int
    call_id: int
    message: Any


class Exited(Stimulus):
    rank: int
    death: Failure | None = None  # None if we caused the exit, or the rank had finished.


class Redo(Stimulus):
    """The next report replaces so many of the last ones, which took so long."""

    reports: int
    seconds: float


class NestedRunChanged(Stimulus):
    """A rank has opened a run of its own, or that run's workers are all gone."""

    is_open: bool


# From the policy and the driver


class JobStopped(Stimulus):
    """The job's end is recorded."""


class SaveWanted(Stimulus):
    """The policy wants a checkpoint of the report that it is deciding on."""


class Interrupt(Stimulus):
    """End the attempt without blame, and queue the job again."""

    reason: Reason
    at_next_checkpoint: bool = False


class Hold(Stimulus):
    """A user wants the job paused as soon as that loses no work, or no longer does."""

    is_wanted: bool


class Fail(Stimulus):
    failure: Failure


class Shutdown(Stimulus):
    """The driver must end, and allows the grace of a preemption."""

    reason: Reason
    grace_s: float | None = None  # Where a batch system has said how long there is.


class Tick(Stimulus):
    """Time has passed. The limits on ranks that are late or stuck may change during a run."""

    late_warning_s: float = 60.0
    late_timeout_s: float = math.inf


# The outcomes of effects


class UploadMayBegin(Stimulus):
    call_id: int
    checkpoint: int
    path: str


class LookedFor(Stimulus):
    found: bool


class Decided(Stimulus):
    """The report is recorded, and so is whatever the policy made of it."""

    path: str | None = None  # Of its checkpoint, as committed.


class Refused(Stimulus):
    """The journal can't hold the report."""

    why: str


class Durable(Stimulus):
    """A report's checkpoint would now survive the driver."""

    calls: Calls
    verdict: Verdict
    is_last: bool  # The attempt was waiting for this checkpoint, to end.


class StillStarting(Stimulus):
    rank: int
    host: str
    doing: str


class PassOnSigterm(Stimulus):
    """Ranks that were not sent the driver's SIGTERM get it now, for the user's own handlers."""


class Close(Stimulus):
    shutting_down: bool = False
    peak_memory: int = 0


class StorageChecked(Stimulus):
    failure: Failure | None
    shutting_down: bool
    breakdown: Exception | None = None  # The run's storage is what failed.
    cause: str = ""

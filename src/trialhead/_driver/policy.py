"""What Tune and Train each implement: events in, and decisions out through `Jobs`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

from msgspec import Struct

from trialhead._core.state import Job
from trialhead._model.events import Event
from trialhead._model.specs import RetryLimits
from trialhead._worker.payload import Payload


class Plan(Struct, frozen=True):
    """How to run a job's next attempt."""

    payload: Payload  # Of a `worker.main.Program`.
    arguments: bytes
    retries: RetryLimits
    name_checkpoint: Callable[[Job, str | None], str]  # The path for its next one, given the user's name.
    env: dict[str, str] = {}
    seed: int | None = None
    timeout_s: float | None = None
    timeout_setting: str = "trial_timeout_s"
    exit_grace_s: float = 10.0  # For `finally` blocks and a last save, once it is told to end.
    reusable: bool = False
    gang: bool = False  # Ranks see each other's GPUs, take SIGTERM as a preemption notice, and give stacks.
    reporters: int | None = None  # Only so many of the first ranks meet in reports and collectives.
    sync_artifacts: Literal["never", "at_end", "at_checkpoints"] = "never"


class Policy(Protocol):
    def begin(self) -> None:
        """The run is open, and what a dead driver left behind has been tidied."""

    def observe(self, event: Event) -> None:
        """Hears each event once it is folded. What it decides on a report is exact: the workers wait."""

    def advance(self) -> bool:
        """Submits jobs. Called when something has changed, and on a timer. False when the run is over."""

    def candidates(self) -> Iterable[Job]:
        """The jobs to start, best first. Consumed lazily, between starts."""

    def plan(self, job: Job) -> Plan: ...

    def answer(self, job: Job, question: Any, reply: Callable[[Any], None]) -> None:
        """A worker has sent `Ask`, and waits until `reply` is called."""

    def end(self) -> None:
        """All workers are gone, however the run ended."""

"""The settings and facts that events carry. Tune's and Train's configs both become these."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from trialhead._model.values import Values

Mode = Literal["min", "max"]
Severity = Literal["error", "warning", "info"]
Cause = Literal["worker", "controller", "preemption", "memory", "timeout", "start", "mismatch"]
Budget = Literal["worker", "controller", "preemption"]
LAST_OUTPUT = "Its last output on stderr:"  # In a failure's hint, before what the worker printed.


class Objective(Struct, frozen=True):
    metric: str
    mode: Mode

    def signed(self, value: float) -> float:
        """Turns a value into a score for which higher is better, and such a score back."""
        return value if self.mode == "max" else -value


class Retention(Struct, frozen=True, omit_defaults=True):
    num_to_keep: int | None = None
    score: Objective | None = None
    keep_best_trials: int | None = None  # Across the run: only so many finished jobs keep checkpoints.
    order_guessed: bool = False  # Nothing says which way `score` is better, so the other extreme stays too.
    spared: tuple[Objective, ...] = ()  # The best by each stays too: those of the sweep around a trainer.
    max_total_bytes: int | None = None  # Across the run.


class RetryLimits(Struct, frozen=True, omit_defaults=True):
    """How many failures of each kind a job survives. None is no limit."""

    worker: int | None = 0
    controller: int | None = None
    preemption: int | None = None


TrainerKind = Literal["train", "rl"]


class RunSpec(Struct, frozen=True, omit_defaults=True):
    objective: Objective | None = None
    metric: str | None = None  # Where one was named without a mode.
    retention: Retention = Retention()
    retries: RetryLimits = RetryLimits()
    planned_jobs: int | None = None  # None: endless, or not known.
    max_concurrent: int | None = None
    time_budget_s: float | None = None
    attempt_timeout_s: float | None = None
    delimiter: str = "/"
    repeat: int = 1  # How often a `Repeater` runs each config.
    trainer: TrainerKind | None = None  # None for a sweep, and in runs that were stored without it.
    objectives: tuple[Objective, ...] = ()  # Two or more, or none. Their front is the best.


class Reason(Struct, frozen=True, omit_defaults=True):
    """Why something was decided: a kind to match on, a clause to read, and the numbers behind it."""

    kind: str
    message: str
    facts: Values = {}

    def __str__(self) -> str:
        return self.message


class ConfirmedLeader(Struct, frozen=True, omit_defaults=True):
    """What one of a search's leaders came to under fresh seeds. Numbers are as they were reported."""

    trial: str  # The search's own.
    values: tuple[float | None, ...]  # By seed. None where its run gave no result.
    result: str | None = None  # The run that stands for it: the nearest to the mean.
    mean: float | None = None
    low: float | None = None  # None if the values are all equal.
    high: float | None = None
    tied: bool = False  # It can't be told apart from the winner.

    @property
    def failed(self) -> int:
        return self.values.count(None)

    @property
    def n(self) -> int:
        return len(self.values) - self.failed


class Failure(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    message: str  # "ValueError: bad shard" for an exception, else a sentence.
    rank: int = 0
    traceback: str = ""  # The user's frames, as Python prints them.
    error_types: tuple[str, ...] = ()  # "module:name" of the exception's class, then of its bases.
    error_text: str = ""  # str(exception).
    where: str = ""  # "file:line" of the innermost frame.
    hint: str = ""
    exit_code: int | None = None  # Negative for a signal.
    facts: Values = {}

    def full_text(self) -> str:
        return "\n".join(part for part in (self.traceback.rstrip() or self.message, self.hint) if part)

    def signature(self) -> tuple[str, ...]:
        """Equal for failures that a user would call the same error."""
        if self.error_types:
            return (self.error_types[0], self.where)
        return (self.cause, str(self.exit_code))


class Parent(Struct, frozen=True):
    """The trial that another goes on from. The child's run has its own copy of all that it needs."""

    run: str  # Its address at the time.
    run_id: str  # Tells its sweep from a later one of that name. Empty for Ray's.
    trial: str
    checkpoint: str  # The copy, relative to the child's run.
    iteration: int  # At that checkpoint, like the next two.
    total_s: float
    metrics: Values
    curve: str  # Names the object file with its reports until then, after those of its own parents.


class StoredFile(Struct, frozen=True, array_like=True):
    """One line of a checkpoint's manifest."""

    path: str  # Relative to the checkpoint's folder.
    size: int
    digest: str | None = None  # "algorithm:hex"; None where the user's own code stored the file.

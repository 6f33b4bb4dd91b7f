"""What `Trainer.fit` raises when the retries are used up."""

from __future__ import annotations

from dataclasses import dataclass

from trialhead._model.errors import TrialheadError


@dataclass(frozen=True)
class PreemptionInfo:
    """A notice that some ranks are about to lose their machine.

    Args:
        deadline_ms: When they will, as Unix time in milliseconds, if that is known.
        preempted_node_to_ranks: Those ranks, by the id of their node.
    """

    deadline_ms: int | None
    preempted_node_to_ranks: dict[str, list[int]]

    @property
    def preempted_node_ids(self) -> list[str]:
        """The ids of those nodes, sorted."""
        return sorted(self.preempted_node_to_ranks)

    @property
    def preempted_ranks(self) -> list[int]:
        """The ranks on all of those nodes, sorted."""
        return sorted(rank for ranks in self.preempted_node_to_ranks.values() for rank in ranks)


class TrainingFailedError(TrialheadError, RuntimeError):
    """The base of the errors that a trainer's `fit` raises when its retries are used up."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class WorkerGroupError(TrainingFailedError):
    """A rank raised, exited or was killed.

    Args:
        error_message: What happened.
        worker_failures: The errors by rank. The first is the cause, and the rest followed from it.
    """

    def __init__(self, error_message: str, worker_failures: dict[int, Exception]) -> None:
        super().__init__(error_message, worker_failures)
        self.worker_failures = worker_failures


class ControllerError(TrainingFailedError):
    """The workers could not be started, or a callback raised.

    Args:
        controller_failure: The error behind it.
    """

    def __init__(self, controller_failure: Exception) -> None:
        super().__init__(controller_failure)
        self.controller_failure = controller_failure

    def __str__(self) -> str:
        failure = self.controller_failure
        return str(failure) if isinstance(failure, TrialheadError) else f"{type(failure).__name__}: {failure}"


class PreemptionError(TrainingFailedError):
    """The run was preempted more often than `max_preemption_failures` allows.

    Args:
        preemption_info: The last notice.
        drain_timed_out: Whether the grace period passed without a checkpoint.
        text: The message, in place of the default one.
    """

    def __init__(
        self, preemption_info: PreemptionInfo, drain_timed_out: bool = False, text: str = ""
    ) -> None:
        super().__init__(preemption_info, drain_timed_out, text)
        self.preemption_info, self.drain_timed_out = preemption_info, drain_timed_out

    def __str__(self) -> str:
        return str(self.args[2] or f"Ranks {self.preemption_info.preempted_ranks} were preempted.")

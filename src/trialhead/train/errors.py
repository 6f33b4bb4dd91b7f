"""What `Trainer.fit` raises when the retries are used up."""

from __future__ import annotations

from dataclasses import dataclass

from trialhead._model.errors import TrialheadError


@dataclass(frozen=True)
class PreemptionInfo:
    """Some ranks are about to lose their machine. The deadline is Unix time in milliseconds."""

    deadline_ms: int | None
    preempted_node_to_ranks: dict[str, list[int]]

    @property
    def preempted_node_ids(self) -> list[str]:
        return sorted(self.preempted_node_to_ranks)

    @property
    def preempted_ranks(self) -> list[int]:
        return sorted(rank for ranks in self.preempted_node_to_ranks.values() for rank in ranks)


class TrainingFailedError(TrialheadError, RuntimeError):
    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class WorkerGroupError(TrainingFailedError):
    """`worker_failures` has the rank that failed first, which is the cause, before any that it took down."""

    def __init__(self, error_message: str, worker_failures: dict[int, Exception]) -> None:
        super().__init__(error_message, worker_failures)
        self.worker_failures = worker_failures


class ControllerError(TrainingFailedError):
    """The workers could not be started, or a callback raised."""

    def __init__(self, controller_failure: Exception) -> None:
        super().__init__(controller_failure)
        self.controller_failure = controller_failure

    def __str__(self) -> str:
        failure = self.controller_failure
        return str(failure) if isinstance(failure, TrialheadError) else f"{type(failure).__name__}: {failure}"


class PreemptionError(TrainingFailedError):
    """`drain_timed_out` says that the grace passed without a checkpoint."""

    def __init__(
        self, preemption_info: PreemptionInfo, drain_timed_out: bool = False, text: str = ""
    ) -> None:
        super().__init__(preemption_info, drain_timed_out, text)
        self.preemption_info, self.drain_timed_out = preemption_info, drain_timed_out

    def __str__(self) -> str:
        return str(self.args[2] or f"Ranks {self.preemption_info.preempted_ranks} were preempted.")

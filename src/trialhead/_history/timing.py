"""Where an attempt's time went."""

from __future__ import annotations

from msgspec import Struct

from trialhead._core.state import Attempt, Job
from trialhead._model.units import format_duration


class Split(Struct):
    """Seconds. All but `waiting` are spent holding resources."""

    waiting: float = 0.0
    start_up: float = 0.0
    user_code: float = 0.0
    barrier: float = 0.0
    upload: float = 0.0

    @property
    def held(self) -> float:
        return self.start_up + self.user_code + self.barrier + self.upload

    def __str__(self) -> str:
        parts = {
            "start-up": self.start_up,
            "your code": self.user_code,
            "waiting for other ranks": self.barrier,
            "checkpoint uploads": self.upload,
        }
        said = [
            f"{name} {format_duration(s)} ({s / self.held:.0%})" for name, s in parts.items() if s >= 0.05
        ]
        return ", ".join(said) or "under 0.1 s"


def ready_at(attempt: Attempt) -> float | None:
    return max((worker.t for worker in attempt.workers.values()), default=None)


def split_of(job: Job, until: float, rank: int | None = None) -> Split:
    """Of one rank, or of the average one. An attempt that has not ended counts up to `until`."""
    split, summary, running = Split(), job.summary, 0.0
    for start, end in job.earlier_waits:
        split.waiting += end - start
    for attempt in job.attempts:
        end = attempt.ended_at or until
        ready = ready_at(attempt) or end
        split.waiting += max(0.0, attempt.started_at - attempt.queued_at)
        split.start_up += max(0.0, ready - attempt.started_at)
        running += max(0.0, end - ready)
    split.barrier = summary.mean_barrier_s if rank is None else sum(summary.barrier_s[rank : rank + 1])
    # One in the background holds nothing up.
    split.upload = max(0.0, min(summary.upload_s, running - summary.step_s))
    split.user_code = max(0.0, running - split.barrier - split.upload)
    return split

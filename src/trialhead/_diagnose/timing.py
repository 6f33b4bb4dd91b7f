"""Where an attempt's time went."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from trialhead._core.state import Attempt, Job, RunState
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.wording import percent
from trialhead._model.units import format_duration

WORTH_A_NOTE_S = 1.0
WORTH_A_WARNING_S = 60.0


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
            f"{name} {format_duration(s)} ({percent(s, self.held)})" for name, s in parts.items() if s >= 0.05
        ]
        return ", ".join(said) or "under 0.1 s"


def clock(state: RunState, facts: Facts, now: float) -> float:
    """Time stands still for a run that has no driver."""
    return now if facts.outcome == "running" or not state.drivers else state.drivers[-1].last_event_at


def ready_at(attempt: Attempt) -> float | None:
    return max((worker.t for worker in attempt.workers.values()), default=None)


def split(jobs: Iterable[Job], until: float, rank: int | None = None) -> Split:
    """Of one rank, or of the average one."""
    total = Split()
    for job in jobs:
        running = steps = barrier = upload = 0.0
        for attempt in job.attempts:
            end = attempt.ended_at or until
            ready = ready_at(attempt) or end
            total.waiting += max(0.0, attempt.started_at - attempt.queued_at)
            total.start_up += max(0.0, ready - attempt.started_at)
            running += max(0.0, end - ready)
        for row in job.rows:
            report = row.report
            steps += report.step_s
            if report.barrier_s:
                steps += report.barrier_s[0]
                waits = report.barrier_s if rank is None else report.barrier_s[rank : rank + 1]
                barrier += sum(waits) / max(1, len(waits))
            if report.upload_s:
                upload += max(report.upload_s)
        upload = max(0.0, min(upload, running - steps))  # One in the background holds nothing up.
        total.barrier += barrier
        total.upload += upload
        total.user_code += max(0.0, running - barrier - upload)
    return total

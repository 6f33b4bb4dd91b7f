"""What a driver that was cut off had no chance to write down."""

from __future__ import annotations

from trialhead._core.state import RunState
from trialhead._model import events as ev
from trialhead._model.specs import Reason

DRIVER_GONE = Reason("interrupted", "the driver ended without recording why")


def events_after_a_kill(state: RunState) -> list[ev.Event]:
    """Workers end with their driver. It may also have died between an attempt's end and its verdict."""
    if not state.drivers:
        return []
    t = state.drivers[-1].last_event_at
    reason = Reason("interrupted", "the driver ended while it ran")
    ended: list[ev.Event] = [ev.AttemptEnded(t, job) for job in state.live]
    running = sorted((job for job in state.jobs.values() if job.status == "RUNNING"), key=lambda it: it.index)
    # Each goes to the front of the queue, so the oldest is requeued last.
    return ended + [ev.JobRequeued(t, job.id, reason) for job in reversed(running)]

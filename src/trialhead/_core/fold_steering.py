"""The fold's step for what a user asks of a live run."""

from __future__ import annotations

from msgspec.structs import replace

from trialhead._core.state import RunState, Steering
from trialhead._model import events as ev


def apply(state: RunState, event: ev.Steered) -> None:
    steering = state.steering = state.steering or Steering()
    steering.log.append(event)
    match event.action, event.target:
        case "stop", None:
            steering.stopped, steering.to_stop = True, [it.id for it in state.jobs.values() if not it.ended]
            _end_pause(state, steering, event.t)
        case "stop", str(job):
            steering.to_stop.append(job)
        case "pause", None:
            steering.paused_at = state.elapsed_s(event.t)
        case "pause", str(job):
            steering.held.append(job)
        case "resume", only:
            steering.held = [it for it in steering.held if only not in (None, it)]
            _end_pause(state, steering, event.t)
            _release(state, steering, event.t)
        case "add", str(job):
            steering.to_add[job] = event.values
            if state.spec.planned_jobs is not None:
                state.spec = replace(state.spec, planned_jobs=state.spec.planned_jobs + 1)
        case "set", _:
            steering.limits |= event.values
            state.spec = replace(
                state.spec,
                max_concurrent=event.values.get("max_concurrent_trials", state.spec.max_concurrent),
                time_budget_s=event.values.get("time_budget_s", state.spec.time_budget_s),
            )
            if "num_samples" in event.values:
                steering.planned = event.planned
                state.plan(event.planned)


def _end_pause(state: RunState, steering: Steering, t: float) -> None:
    if steering.paused_at is not None:
        steering.paused_s += state.elapsed_s(t) - steering.paused_at
        steering.paused_at = None


def _release(state: RunState, steering: Steering, t: float) -> None:
    """Jobs that only a user had paused go on, ahead of the rest. A scheduler's pause stands."""
    for job in sorted(state.paused.values(), key=lambda it: -it.index):
        if job.reason and job.reason.kind == "user-paused" and not steering.holds(job):
            job.reason = None
            if job.live:  # It waits in a report.
                state.set_status(job, "RUNNING", t)
            else:
                state.set_status(job, "PENDING", t)
                state.pending = {job.id: job, **state.pending}

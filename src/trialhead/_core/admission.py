"""Whether a job may start now, and if not, what it waits for."""

from __future__ import annotations

from trialhead._core.pool import Pool
from trialhead._core.retries import pause_left
from trialhead._core.state import Job, RunState
from trialhead._model.resources import Node, Request, Resources, Wait, describe, total
from trialhead._model.units import count_of, format_amount, format_bytes


def concurrency_wait(state: RunState, starting: int = 0) -> Wait | None:
    limit = state.spec.max_concurrent
    if limit is not None and len(state.live) + starting >= limit:
        return Wait("concurrency", f"a turn under max_concurrent_trials={limit}")
    return None


def has_room(state: RunState, request: Request, nodes: tuple[Node, ...], can_grow: bool) -> bool:
    """Whether a new job like this would start now, or would make an autoscaler add a node."""
    if concurrency_wait(state, len(state.pending)):
        return False
    taken = (slot for job in state.live.values() for slot in job.attempts[-1].slots)
    return can_grow or not state.live or Pool(nodes, taken).place(request) is not None


def memory_wait(state: RunState, job: Job, limit: int, typical: int) -> Wait | None:
    """After memory has run out once, jobs are admitted by what they were seen to use.

    `typical` stands in for a job that has no history of its own.
    """
    if not state.live:
        return None
    need = job.learned_memory or typical
    held = sum(
        max(other.attempts[-1].peak_memory, other.learned_memory or typical) for other in state.live.values()
    )
    if held + need <= limit:
        return None
    return Wait("memory", f"{format_bytes(need)} of the {format_bytes(limit)} of memory to come free")


def resource_wait(request: Request, pool: Pool) -> Wait:
    have = ", ".join(format_amount(*it) for it in _too_few(request, pool).items())
    return Wait("resources", describe(total(request.smallest().bundles)) + f" ({have} free)" * bool(have))


def _too_few(request: Request, pool: Pool) -> Resources:
    """What is free of each resource that the request needs more of."""
    asked, free = total(request.smallest().bundles), pool.free()
    return {name: max(0, free.get(name, 0)) for name in asked if asked[name] > free.get(name, 0)}


def _pool_of(state: RunState) -> Pool:
    return Pool(state.nodes, (slot for job in state.live.values() for slot in job.attempts[-1].slots))


def holders_of(state: RunState, request: Request) -> tuple[list[str], list[Job]]:
    """The resources that the request waits for, and the jobs that hold any of them.

    Where enough of each is free but not in one place, these are all that it asks for.
    """
    scarce = list(_too_few(request, _pool_of(state)) or total(request.smallest().bundles))
    return scarce, [
        job
        for job in state.live.values()
        if any(slot.resources.get(name) for slot in job.attempts[-1].slots for name in scarce)
    ]


def wait_of(state: RunState, job: Job) -> Wait | None:
    """What a job that isn't running waits for, from the journal alone."""
    if state.steering and job.status in ("PENDING", "PAUSED") and state.steering.holds(job):
        return Wait("user", "`trialhead resume`, since a user paused it")
    if job.status == "PAUSED":
        return Wait("scheduler", f"the scheduler to resume it ({job.reason})")
    if job.status != "PENDING":
        return None
    now = state.drivers[-1].last_event_at if state.drivers else 0.0
    if job.reason and pause_left(job, now):
        pause_s, in_a_row = job.reason.facts["pause_s"], job.reason.facts["in_a_row"]
        return Wait("retry", f"a pause of {pause_s:g} s to end, after {in_a_row} failures with no progress")
    if limited := concurrency_wait(state):
        return limited
    # The journal holds the reason for the first in line only; those behind it share it.
    recorded = job.wait or next(it for it in state.pending.values() if not pause_left(it, now)).wait
    if recorded and recorded.kind not in ("resources", "concurrency"):
        return recorded
    pool = _pool_of(state)
    if pool.place(job.request):
        return Wait("scheduler", "its turn to start")
    holders = [it.id for it in holders_of(state, job.request)[1]]
    names = ", ".join(holders) if len(holders) <= 4 else count_of(len(holders), "running trial")
    return Wait("resources", resource_wait(job.request, pool).detail + f"; held by {names}" * bool(names))

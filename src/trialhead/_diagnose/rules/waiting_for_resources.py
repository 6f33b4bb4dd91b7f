"""What the job that is next in line waits for, and who has it."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.admission import wait_of
from trialhead._core.retries import pause_left
from trialhead._core.state import Job, RunState
from trialhead._diagnose import wording as w
from trialhead._diagnose.capacity import room_for
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.failures import fatal, fatal_text
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids
from trialhead._model.resources import Wait, describe, total
from trialhead._model.units import count_of, format_amount, format_duration

CODE = "waiting-for-resources"
STALLED_S = 10.0
MAX_NODES = 5
_FIXES = {
    "resources": "To run more at once, ask for less in {setting}.",
    "memory": "Memory ran out before, so fewer now run at once.",
    "retry": "The pause doubles with each such failure, up to a minute. Ctrl-C ends it.",
    "files": "Raise the hard limit on open files (`ulimit -Hn`).",
    "gang": "A running trial's workers go first, so that trials can't block each other.",
    "placement": "Free some of the cluster, or ask for less in {setting}. `ray status` shows who holds it.",
    "cluster": "Free some of the cluster, or add nodes. `ray status` shows who holds it.",
    "start": "The resources are reserved. To start sooner, install what runtime_env asks for on the nodes.",
    "autoscaler": "Check the autoscaler's quota and node types with `ray status`, or ask for less in "
    "{setting}. For slow nodes, wait longer:\ntrialhead.init(..., placement_timeout_s=900)",
}


def check(state: RunState, facts: Facts, now: float) -> Iterator[Finding]:
    setting = "ScalingConfig" if state.kind == "train" else "tune.with_resources"
    waiting = list(state.pending.values())
    if fatal(facts, "PlacementTimeoutError") is not None:
        yield Finding(
            CODE,
            "error",
            "The run gave up waiting for resources.",
            (fatal_text(facts), *(_holdings(state, waiting[0]) if waiting else ())),
            _FIXES["autoscaler"].format(setting=setting),
            announced=True,
        )
    if facts.outcome != "running" or not waiting:
        return
    job = next((it for it in waiting if not pause_left(it, now)), waiting[0])
    wait = wait_of(state, job)
    if wait is None or wait.kind == "scheduler":
        return
    waited = now - job.queued_at
    last_busy = (attempt.ended_at or now for other in state.jobs.values() for attempt in other.attempts[-1:])
    stalled = not state.live and now - max(job.queued_at, max(last_busy, default=0.0)) >= STALLED_S
    stalled = stalled and wait.kind != "retry"
    subject = w.name(state, job) + " waits" if len(waiting) == 1 else f"{len(waiting):,} trials wait"
    what = describe(total(job.request.bundles)) if wait.kind == "resources" and state.live else wait.detail
    yield Finding(
        CODE,
        "warning" if stalled else "info",
        w.sentence(f"{subject} for {w.first_line(what)}" + ", and nothing is running" * stalled),
        (
            w.sentence(
                f"{w.name(state, job)} asks for {job.request}, and has waited {format_duration(waited)}"
            ),
            *([w.sentence(wait.detail)] if w.first_line(wait.detail) != wait.detail else []),
            *_holdings(state, job),
            *_limit(state),
        ),
        _fix(state, job, wait, setting, stalled),
        ids(waiting),
        {"kind": wait.kind, "waited_s": waited, "waiting": len(waiting)},
    )


def _holdings(state: RunState, job: Job) -> Iterator[str]:
    wanted = total(job.request.bundles)
    for node in state.nodes[:MAX_NODES]:
        held = [(it, s) for it in state.live.values() for s in it.attempts[-1].slots if s.node == node.id]
        taken = total(slot.resources for _, slot in held)
        parts = [
            f"{format_amount(name, node.resources.get(name, 0))}"
            + (f", of which this run holds {format_amount(name, taken[name])}" if name in taken else "")
            for name in wanted
        ]
        holders = list({it.id: it for it, _ in held}.values())
        by = f" ({w.names(state, holders)})" if holders else ""
        yield f"Node {node.host} has {'; '.join(parts)}{by}."
    if len(state.nodes) > MAX_NODES:
        yield f"There are {count_of(len(state.nodes) - MAX_NODES, 'more node')}."


def _limit(state: RunState) -> Iterator[str]:
    if limit := state.spec.max_concurrent:
        yield (
            f"max_concurrent_trials is {limit}, and {len(state.live)} "
            f"{w.plural(len(state.live), 'runs', 'run')}."
        )


def _fix(state: RunState, job: Job, wait: Wait, setting: str, stalled: bool) -> str:
    if wait.kind != "concurrency":
        return _FIXES["placement" if stalled and wait.kind == "resources" else wait.kind].format(
            setting=setting
        )
    room = room_for(state, job.request)
    if room <= len(state.live):
        return "No more would fit without the limit."
    return f"Unless the limit is there on purpose, raise it:\nTuneConfig(max_concurrent_trials={room})"

"""What the job that is next in line waits for, and who has it."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.admission import wait_of
from trialhead._core.retries import pause_left
from trialhead._core.state import Job
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts, fatal, fatal_text
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids, room_for
from trialhead._history.history import History
from trialhead._model.resources import Wait, describe, total
from trialhead._model.units import count_of, format_amount, format_duration

CODE = "waiting-for-resources"
STALLED_S = 10.0
MAX_NODES = 5
_WAIT_FOR_SLURM = "Leave placement_timeout_s out of trialhead.init, and the run waits as long as it takes."
_FIXES = {
    "resources": "To run more at once, ask for less in {setting}.",
    "memory": "Memory ran out before, so fewer now run at once.",
    "shared": "Your runs on this machine take turns, and this one goes on by itself. To start sooner, end "
    "the other run, or ask for less in {setting}.",
    "retry": "The pause doubles with each such failure, up to a minute. Ctrl-C ends it.",
    "files": "Raise the hard limit on open files (`ulimit -Hn`).",
    "gang": "A running trial's workers go first, so that trials can't block each other.",
    "placement": "Free some of the cluster, or ask for less in {setting}. `ray status` shows who holds it.",
    "cluster": "Free some of the cluster, or add nodes. `ray status` shows who holds it.",
    "start": "The resources are reserved. To start sooner, install what runtime_env asks for on the nodes.",
    "queue": "The run goes on by itself when Slurm starts the job. A shorter --time, fewer resources or "
    "another partition may start sooner. `squeue --me --start` shows Slurm's estimate.",
    "autoscaler": "Check the autoscaler's quota and node types with `ray status`, or ask for less in "
    "{setting}. For slow nodes, wait longer:\ntrialhead.init(..., placement_timeout_s=900)",
}


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    setting = "ScalingConfig" if run.kind == "train" else "tune.with_resources"
    waiting = list(run.state.pending.values())
    if (error := fatal(facts, "PlacementTimeoutError")) is not None:
        is_slurm = str(error.get("command")).startswith("squeue")
        yield Finding(
            CODE,
            "error",
            "The run gave up waiting for resources.",
            (fatal_text(facts), *(_holdings(run, waiting[0]) if waiting else ())),
            _WAIT_FOR_SLURM if is_slurm else _FIXES["autoscaler"].format(setting=setting),
            announced=True,
        )
    if facts.outcome != "running" or facts.is_suspended or not waiting:
        return
    job = next((it for it in waiting if not pause_left(it, now)), waiting[0])
    wait = wait_of(run.state, job)
    if wait is None or wait.kind in ("scheduler", "user"):
        return
    waited = now - job.queued_at
    stalled = not run.state.live and now - max(job.queued_at, run.state.attempt_ended_at) >= STALLED_S
    stalled = stalled and wait.kind != "retry"
    subject = w.name(run, job) + " waits" if len(waiting) == 1 else f"{len(waiting):,} trials wait"
    what = (
        describe(total(job.request.bundles)) if wait.kind == "resources" and run.state.live else wait.detail
    )
    yield Finding(
        CODE,
        "warning" if stalled else "info",
        w.sentence(f"{subject} for {w.first_line(what)}" + ", and nothing is running" * stalled),
        (
            w.sentence(
                f"{w.name(run, job)} asks for {job.request}, and has waited {format_duration(waited)}"
            ),
            *([w.sentence(wait.detail)] if w.first_line(wait.detail) != wait.detail else []),
            *_holdings(run, job),
            *_limit(run),
        ),
        _fix(run, job, wait, setting, stalled),
        ids(waiting),
        {"kind": wait.kind, "waited_s": waited, "waiting": len(waiting)},
    )


def _holdings(run: History, job: Job) -> Iterator[str]:
    wanted = total(job.request.bundles)
    for node in run.state.nodes[:MAX_NODES]:
        held = [(it, s) for it in run.state.live.values() for s in it.attempts[-1].slots if s.node == node.id]
        taken = total(slot.resources for _, slot in held)
        parts = [
            f"{format_amount(name, node.resources.get(name, 0))}"
            + (f", of which this run holds {format_amount(name, taken[name])}" if name in taken else "")
            for name in wanted
        ]
        holders = list({it.id: it for it, _ in held}.values())
        by = f" ({w.names(run, holders)})" if holders else ""
        yield f"Node {node.host} has {'; '.join(parts)}{by}."
    if len(run.state.nodes) > MAX_NODES:
        yield f"There are {count_of(len(run.state.nodes) - MAX_NODES, 'more node')}."


def _limit(run: History) -> Iterator[str]:
    if limit := run.spec.max_concurrent:
        yield (
            f"max_concurrent_trials is {limit}, and {len(run.state.live)} "
            f"{w.plural(len(run.state.live), 'runs', 'run')}."
        )


def _fix(run: History, job: Job, wait: Wait, setting: str, stalled: bool) -> str:
    if wait.kind != "concurrency":
        return _FIXES["placement" if stalled and wait.kind == "resources" else wait.kind].format(
            setting=setting
        )
    room = room_for(run, job.request)
    if room <= len(run.state.live):
        return "No more would fit without the limit."
    return f"Unless the limit is there on purpose, raise it:\nTuneConfig(max_concurrent_trials={room})"

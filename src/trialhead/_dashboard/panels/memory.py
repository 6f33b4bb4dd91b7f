"""Memory by trial and by process."""

from __future__ import annotations

import heapq
from collections import Counter
from typing import Any

from trialhead._core.state import Job
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, by_attempt
from trialhead._history.history import History
from trialhead._model import events as ev
from trialhead._model.resources import total
from trialhead._present.plots.common import identity
from trialhead._present.text import shortened
from trialhead._present.timeline import began_at

MAX_TRIALS = 60
MAX_PROCESSES = 8
MAX_SAMPLES = 200


def memory(run: FollowedRun, query: Query) -> dict[str, Any]:
    view = run.view
    measured = view.all_jobs.where("peak_memory")
    limits = [node.resources.get("memory", 0) for node in view.state.nodes]
    return {
        "limit": max(limits, default=0) or None,
        "measured": len(measured),
        "trials": [_of_job(view, job) for job in measured.sorted_by("peak_memory", True)[:MAX_TRIALS]],
    }


def _of_job(view: History, job: Job) -> dict[str, Any]:
    return {
        **identity(job),
        "peak": job.peak_memory,
        "request": total(job.request.bundles).get("memory"),
        "ran_out": bool(job.failure and job.failure.cause == "memory"),
        "times_out": sum(bool(it.failure and it.failure.cause == "memory") for it in job.attempts),
        **by_process(view, job),
    }


def by_process(view: History, job: Job) -> dict[str, Any]:
    """Each sample names only its largest processes. What the others hold comes last.

    Each of `attempts` has a list of sizes for each of `processes`, which are names with their colours.
    """
    samples = [sample for sample in job.memory if sample.size]  # A process that has just ended reads 0.
    attempts = [
        [max(stretch, key=lambda sample: sample.size) for stretch in stretches]
        for stretches in by_attempt(job, samples, MAX_SAMPLES)
    ]
    sizes = {sample.t: _sizes(view, job, sample) for its in attempts for sample in its}
    peaks: Counter[tuple[float, str]] = Counter()
    for each in sizes.values():
        peaks |= each
    kept = sorted(heapq.nlargest(MAX_PROCESSES, peaks, key=peaks.__getitem__))

    def split(sample: ev.MemorySampled) -> list[int]:
        named = [sizes[sample.t][process] for process in kept]
        return [*named, max(0, sample.size - sum(named))]

    return {
        "processes": [
            *((name, f"series-{place}") for place, (_, name) in enumerate(kept)),
            ("other processes", "stopped"),
        ],
        "attempts": [
            {
                "t": [round(sample.t - began_at(view), 3) for sample in its],
                "size": [sample.size for sample in its],
                "sizes": list(zip(*map(split, its), strict=True)),
            }
            for its in attempts
        ],
    }


def _sizes(view: History, job: Job, sample: ev.MemorySampled) -> Counter[tuple[float, str]]:
    """By each process's rank and name. Those that are no rank sort last."""
    workers = next((it.workers for it in reversed(job.attempts) if it.started_at < sample.t), {})
    ranks = {worker.pid: worker.rank for worker in workers.values()}
    sizes: Counter[tuple[float, str]] = Counter()
    for it in sample.largest:
        if (rank := ranks.get(it.pid)) is None:
            sizes[float("inf"), f"{shortened(it.name, 40)} (pid {it.pid})"] += it.size
        else:
            sizes[rank, f"rank {rank}" if view.kind == "train" else "the trial's process"] += it.size
    return sizes

"""Memory that keeps rising from report to report, as a leak does and a warm-up doesn't."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from trialhead._core.state import Job
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids
from trialhead._history.history import History
from trialhead._model.units import count_of, format_bytes, format_duration

CODE = "memory-growth"
MIN_SAMPLES = 5
MIN_REPORTS = 5
MIN_GROWTH = 50e6
MIN_SHARE = 0.25  # Of what it had at its first report.
PARTS = 4


class _Growth(NamedTuple):
    job: Job
    before: float
    after: float
    reports: int
    seconds: float
    samples: int


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    watched = run.all_jobs.where("memory_samples", MIN_SAMPLES.__le__).where("row_count", MIN_REPORTS.__le__)
    growths = list(filter(None, (_growth(run, job) for job in watched)))
    if not growths:
        return
    job, before, after, reports, seconds, samples = max(growths, key=lambda it: it.after - it.before)
    rate, jobs = (after - before) / reports, [growth.job for growth in growths]
    evidence = [
        f"{w.capital(w.name_and_config(run, job))} grew from {format_bytes(before)} to "
        f"{format_bytes(after)} over "
        f"{count_of(reports, 'report')} and {format_duration(seconds)}, and in every quarter of that time "
        f"({samples} samples)."
    ]
    node = next((node for node in run.state.nodes if node.id == job.attempts[-1].slots[0].node), None)
    if node and (limit := node.resources.get("memory", 0)) > after:
        left = count_of(max(1, round((limit - after) / rate)), "more report")
        evidence.append(f"At that rate it would fill the node's {format_bytes(limit)} by itself in {left}.")
    if len(largest := job.memory[-1].largest) > 1:
        evidence.append(
            f"Its largest process is {largest[0].name} (pid {largest[0].pid}), at "
            f"{format_bytes(largest[0].size)}."
        )
    yield Finding(
        CODE,
        "warning",
        f"Memory keeps growing in {w.who(run, jobs)}, by "
        f"{'up to ' * (len(jobs) > 1)}{format_bytes(rate)} a report.",
        tuple(evidence),
        "Look for what each step adds to and nothing clears: a list of outputs, a cache, open figures, or a "
        "tensor that is kept with its graph (keep loss.item(), not loss).",
        ids(jobs),
        {"bytes_per_report": rate, "before": before, "after": after},
    )


def _growth(run: History, job: Job) -> _Growth | None:
    """Over its latest attempt that reported, from the first report on, when loading is over."""
    attempt, end = job.last_row.attempt, job.last_row.report.t
    reports = min(attempt.reports, job.row_count)
    start = run.rows(job)[-reports].report.t
    samples = [it for it in job.memory if attempt.started_at <= it.t <= end]
    times = [it.t for it in samples]
    inside = len(times) - bisect_right(times, start)
    if reports < MIN_REPORTS or inside < MIN_SAMPLES:
        return None
    start = max(start, times[0])
    marks = (start + (end - start) * part / PARTS for part in range(PARTS + 1))
    sizes = [samples[max(0, bisect_right(times, mark) - 1)].size for mark in marks]
    grown = sizes[-1] - sizes[0]
    steady = all(after - before >= grown / PARTS / 3 for before, after in pairwise(sizes))
    if not steady or grown < max(MIN_GROWTH, sizes[0] * MIN_SHARE):
        return None
    return _Growth(job, sizes[0], sizes[-1], reports - 1, end - start, inside)

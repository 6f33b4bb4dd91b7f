"""What each slot and rank did at each moment, and the same as a Chrome trace."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

from trialhead._core.rows import waits_of_ranks
from trialhead._core.state import Attempt, Job
from trialhead._history.history import History
from trialhead._journal import read_journal
from trialhead._model import events as ev
from trialhead._present.tables import label_of

Phase = Literal["waiting", "start-up", "user code", "barrier", "upload"]
QUEUE, BACKGROUND = "queue", "background uploads"
SHORTEST_WAIT_S = 0.001  # Less is the cost of a message, not a wait.


class Span(NamedTuple):
    start: float
    end: float
    phase: Phase
    job: Job
    attempt: int
    rank: int = 0


class Lane(NamedTuple):
    group: str  # A node, `QUEUE` or `BACKGROUND`.
    name: str
    spans: list[Span]  # In order. They never overlap.


class _Meeting(NamedTuple):
    """A report, with the moment at which its last rank arrived."""

    at: float
    report: ev.Reported
    in_background: bool


def lanes_of(run: History, until: float) -> list[Lane]:
    """A lane for each of a trainer's ranks and each slot that trials took turns in, then the queue's."""
    ranks: dict[tuple[str, int], list[Span]] = defaultdict(list)
    turns: dict[str, list[list[Span]]] = defaultdict(list)
    waits: list[list[Span]] = []
    uploads: list[list[Span]] = []
    hosts = {node.id: node.host for node in run.state.nodes}
    jobs = list(run.all_jobs)
    reports = _reports_of(run, jobs)
    for job in jobs:
        waits += ([span] for span in waits_of(job, until))
        for attempt in job.attempts:
            meetings = _meetings(run, reports.get((job.id, attempt.number), ()))
            uploads += (
                [Span(it.at, it.report.t, "upload", job, attempt.number)]
                for it in meetings
                if it.in_background
            )
            for rank, slot in enumerate(attempt.slots[: max(1, len(attempt.slots) - job.request.spare)]):
                spans = [it for it in _spans(job, attempt, rank, meetings, until) if it.end > it.start]
                host = hosts.get(slot.node, slot.node)
                if run.kind == "train" and job.index == 0:
                    ranks[host, rank] += spans
                elif spans:
                    turns[host].append(spans)
    by_rank = sorted(ranks.items(), key=lambda item: item[0][1])
    lanes = [Lane(host, f"rank {rank}", spans) for (host, rank), spans in by_rank]
    for host, held in turns.items():
        lanes += _packed(host, "slot", held)
    return lanes + _packed(BACKGROUND, "upload", uploads) + _packed(QUEUE, "queue", waits)


def waits_of(job: Job, until: float) -> Iterator[Span]:
    periods = [(it.queued_at, it.started_at, it.number) for it in job.attempts]
    for start, end in job.earlier_waits:
        periods.append((start, end, 1 + sum(it.started_at < end for it in job.attempts)))
    if job.status in ("PENDING", "PAUSED"):
        periods.append((job.queued_at, until, len(job.attempts) + 1))
    for start, end, number in periods:
        if end - start >= SHORTEST_WAIT_S:
            yield Span(start, end, "waiting", job, number)


def _reports_of(run: History, jobs: Sequence[Job]) -> dict[tuple[str, int], list[ev.Reported]]:
    """By job and attempt, where ranks may have waited or uploaded.

    Steps that were redone after a resume have left the results, so only the journal still has them.
    """
    reports: dict[tuple[str, int], list[ev.Reported]] = {}
    redone: dict[tuple[str, int], list[ev.Reported]] = {}
    for job in jobs:
        if job.checkpoints_begun or any(len(it.slots) > 1 for it in job.attempts):
            for row in run.rows(job):
                reports.setdefault((job.id, row.attempt.number), []).append(row.report)
            keys = (((job.id, it.number), it.reports) for it in job.attempts)
            redone |= {key: [] for key, made in keys if len(reports.get(key, ())) < made}
    attempts: dict[str, int] = {}
    # The journal of a live run may be ahead of what was read.
    for event in islice(read_journal(run.storage, tolerant=True), run.events) if redone else ():
        if isinstance(event, ev.AttemptStarted):
            attempts[event.job] = event.attempt
        elif isinstance(event, ev.Reported) and (key := (event.job, attempts[event.job])) in redone:
            redone[key].append(event)
    return reports | redone


def _meetings(run: History, reports: Sequence[ev.Reported]) -> list[_Meeting]:
    """Only the reports at which someone waited or uploaded. A report is recorded after its upload."""

    def arrival(report: ev.Reported) -> float:
        return report.t if report.checkpoint is None else run.every_checkpoint[report.checkpoint].begun_at

    def step_of(report: ev.Reported) -> float:
        return report.step_s + (report.barrier_s[0] if report.barrier_s else 0.0)

    meetings: list[_Meeting] = []
    at = uploading_until = 0.0
    for report, following in zip(reports, [*reports[1:], None], strict=False):
        held_back = report.checkpoint is None and report.t < uploading_until + 10 * SHORTEST_WAIT_S
        at = min(at + step_of(report), report.t) if held_back else arrival(report)
        went_on = following and arrival(following) - step_of(following) < report.t - SHORTEST_WAIT_S
        in_background = bool(report.upload_s and went_on)
        if in_background:
            uploading_until = report.t
        if report.barrier_s or report.upload_s:
            meetings.append(_Meeting(at, report, in_background))
    return meetings


def _spans(job: Job, attempt: Attempt, rank: int, meetings: list[_Meeting], until: float) -> Iterator[Span]:
    end = attempt.ended_at or max(until, attempt.started_at)
    cursor = attempt.started_at

    def up_to(t: float, phase: Phase) -> Span:
        nonlocal cursor
        start, cursor = cursor, min(max(cursor, t), end)
        return Span(start, cursor, phase, job, attempt.number, rank)

    yield up_to(attempt.workers[rank].t if rank in attempt.workers else end, "start-up")
    for at, report, in_background in meetings:
        if rank >= max(1, len(report.barrier_s)):
            break  # A rank with another role, which doesn't report.
        # Only the sum of a step's waits in collectives is known, so they are drawn as one, at its end.
        waited = waits_of_ranks(report)[rank] if report.barrier_s else 0.0
        if waited >= SHORTEST_WAIT_S:
            yield up_to(at - waited, "user code")
            yield up_to(at, "barrier")
        if report.upload_s and not in_background:
            yield up_to(at, "user code")
            yield up_to(report.t, "upload")
    hang = attempt.failure.facts.get("hang") if attempt.failure else None
    if hang and rank in hang["waiting"]:
        yield up_to(end - hang["waited_s"], "user code")
        yield up_to(end, "barrier")
    yield up_to(end, "user code")


def _packed(group: str, noun: str, turns: list[list[Span]]) -> list[Lane]:
    """Each turn takes the lowest lane that is free when it begins."""
    lanes: list[Lane] = []
    free: list[int] = []
    busy: list[tuple[float, int]] = []
    for spans in sorted(turns, key=lambda it: it[0].start):
        while busy and busy[0][0] <= spans[0].start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        number = heapq.heappop(free) if free else len(lanes)
        if number == len(lanes):
            lanes.append(Lane(group, f"{noun} {number}", []))
        lanes[number].spans.extend(spans)
        heapq.heappush(busy, (spans[-1].end, number))
    return lanes


def began_at(run: History) -> float:
    return run.state.created.t if run.state.created else 0.0


def trace_events(run: History, lanes: Sequence[Lane]) -> Iterator[dict[str, Any]]:
    """Chrome's trace format: a process for each group, a thread for each lane, whole microseconds."""
    zero, groups = began_at(run), list(dict.fromkeys(lane.group for lane in lanes))
    for pid, group in enumerate(groups, 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": group}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "tid": 0, "args": {"sort_index": pid}}
    for tid, lane in enumerate(lanes, len(groups) + 1):
        where = {"pid": groups.index(lane.group) + 1, "tid": tid}
        yield {"ph": "M", "name": "thread_name", **where, "args": {"name": lane.name}}
        yield {"ph": "M", "name": "thread_sort_index", **where, "args": {"sort_index": tid}}
        for span in lane.spans:
            start, end = (round((t - zero) * 1e6) for t in (span.start, span.end))
            args = {"trial": label_of(span.job), "attempt": span.attempt, "rank": span.rank}
            attempt = span.job.attempts[span.attempt - 1] if span.phase != "waiting" else None
            if (
                attempt
                and attempt.failure
                and (attempt.ended_at, attempt.failure.rank) == (span.end, span.rank)
            ):
                args["failure"] = attempt.failure.message
            times = {"ts": start, "dur": end - start}
            yield {"ph": "X", "name": span.phase, "cat": span.phase, **times, **where, "args": args}

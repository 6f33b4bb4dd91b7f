"""The timeline at the detail that a screen can show, and where the time went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, number_in
from trialhead._present.plots.common import MAX_TIP
from trialhead._present.tables import label_of
from trialhead._present.text import one_line, shortened
from trialhead._present.timeline import BACKGROUND, QUEUE, Lane, Phase, Span, began_at, lanes_of

MAX_SPANS = 2500
MAX_WORK_LANES = 64
MAX_FAILURES = 300
MAX_SLICES = 500


def timeline(run: FollowedRun, query: Query) -> dict[str, Any]:
    """`from` and `to`, in seconds since the run began, zoom in."""
    view, now = run.view, run.now()
    zero, lanes = began_at(view), lanes_of(view, now)
    work = [lane for lane in lanes if lane.group not in (QUEUE, BACKGROUND)]
    shown = work[:MAX_WORK_LANES]
    for group in (BACKGROUND, QUEUE):
        if spans := [span for lane in lanes if lane.group == group for span in lane.spans]:
            shown.append(Lane(group, group, list(_merged(spans))))
    start, end = zero + number_in(query, "from", 0), zero + number_in(query, "to", now - zero)
    visible = [[it for it in lane.spans if it.end > start and it.start < end] for lane in shown]
    is_exact = sum(map(len, visible)) <= MAX_SPANS or end <= start
    slices = min(MAX_SLICES, MAX_SPANS // max(1, len(shown)))
    bars = [
        (place, round(bar[0] - zero, 5), round(bar[1] - bar[0], 5), *bar[2:])
        for place, spans in enumerate(visible)
        for bar in (map(_exact, spans) if is_exact else _sliced(spans, start, end, slices))
    ]
    several_hosts = len({lane.group for lane in work}) > 1
    named = [(_name(lane, several_hosts), lane) for lane in work[:MAX_WORK_LANES]]
    return {
        "lanes": [_name(lane, several_hosts) for lane in shown],
        "hidden_lanes": max(0, len(work) - MAX_WORK_LANES),
        "failures": list(islice(_failures(visible[: min(len(work), MAX_WORK_LANES)], zero), MAX_FAILURES)),
        "bars": bars,
        "exact": is_exact,
        "end": now - zero,
        "totals": [(name, _totals(lane)) for name, lane in named],
    }


def _merged(spans: list[Span]) -> Iterator[Span]:
    """As one lane, where each moment belongs to the earliest of those that cover it."""
    covered_until = 0.0
    for span in sorted(spans, key=lambda it: it.start):
        if span.end > covered_until:
            yield span._replace(start=max(span.start, covered_until))
            covered_until = span.end


def _failures(lanes: list[list[Span]], zero: float) -> Iterator[tuple[Any, ...]]:
    for place, spans in enumerate(lanes):
        for span in spans:
            attempt = span.job.attempts[span.attempt - 1]
            if attempt.failure and (attempt.ended_at, attempt.failure.rank) == (span.end, span.rank):
                message = one_line(attempt.failure.message, 100)
                yield place, span.end - zero, span.job.id, label_of(span.job, MAX_TIP), message


def _name(lane: Lane, with_host: bool) -> str:
    is_work = lane.group not in (QUEUE, BACKGROUND)
    return f"{shortened(lane.group, 24)} {lane.name}" if with_host and is_work else lane.name


def _totals(lane: Lane) -> dict[Phase, float]:
    seconds: dict[Phase, float] = {}
    for span in lane.spans:
        seconds[span.phase] = seconds.get(span.phase, 0.0) + span.end - span.start
    return seconds


def _exact(span: Span) -> tuple[Any, ...]:
    return span.start, span.end, span.phase, span.job.id, label_of(span.job, MAX_TIP)


def _sliced(spans: list[Span], start: float, end: float, count: int) -> list[tuple[Any, ...]]:
    """Each slice shows the phase that is owed the most time, so every colour keeps its true share."""
    width = (end - start) / count
    shares: list[dict[str, float]] = [{} for _ in range(count)]
    for span in spans:
        left, right = max(0.0, (span.start - start) / width), min(count, (span.end - start) / width)
        for place in range(int(left), min(count, int(right) + 1)):
            covered = min(right, place + 1) - max(left, place)
            shares[place][span.phase] = shares[place].get(span.phase, 0.0) + covered
    bars: list[list[Any]] = []
    owed: dict[str, float] = defaultdict(float)
    for place, share in enumerate(shares):
        share["idle"] = 1 - sum(share.values())
        for phase, amount in share.items():
            owed[phase] += amount
        phase = max((it for it in share if share[it] > 1e-9), key=owed.__getitem__)
        owed[phase] -= 1
        if bars and bars[-1][2] == phase:
            bars[-1][1] += width
        else:
            bars.append([start + place * width, start + (place + 1) * width, phase])
    return [tuple(bar) for bar in bars if bar[2] != "idle"]

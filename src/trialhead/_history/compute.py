"""The compute that a run has spent, and the best result that it had at each point."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trialhead._core.rows import metric_of
from trialhead._core.score import FINITE, Standing, ranked
from trialhead._core.state import Job
from trialhead._history.frames import metrics_of
from trialhead._history.history import History
from trialhead._history.ranking import entries_of
from trialhead._model.specs import Objective
from trialhead._model.values import is_number


class Spent(NamedTuple):
    """Seconds, summed over trials. Ray does not record what a trial held, so its CPUs and GPUs are None."""

    trial_s: float
    cpu_s: float | None
    gpu_s: float | None


class Record(NamedTuple):
    """A result that beat all before it, or a confirmed mean, which takes their place."""

    t: float
    job: str
    value: float


class _Span(NamedTuple):
    start: float
    end: float
    cpus: float = 0.0
    gpus: float = 0.0


def _spans_of(run: History, job: Job, now: float) -> Iterator[_Span]:
    if run.written_by == "Ray":  # Its timestamps are whole seconds, and its own total is exact.
        if job.last:
            yield _Span(began := job.last.attempt.started_at, began + job.last.report.total_s)
        return
    for attempt in job.attempts:
        held = (sum(slot.resources.get(name, 0.0) for slot in attempt.slots) for name in ("CPU", "GPU"))
        yield _Span(attempt.started_at, max(attempt.started_at, attempt.ended_at or now), *held)


def spent_by(run: History, moments: Sequence[float], now: float) -> list[Spent]:
    """What the run had spent at each of `moments`, which are in rising order."""
    spans = [span for job in run.all_jobs for span in _spans_of(run, job, now)]
    changes = [(t, sign, span) for span in spans for t, sign in ((span.start, 1), (span.end, -1))]
    changes.sort(key=lambda change: change[0], reverse=True)
    totals, rates, clock, found = [0.0] * 3, [0.0] * 3, changes[-1][0] if changes else 0.0, []
    for moment in moments:
        while changes and clock < moment:
            until = min(moment, changes[-1][0])
            totals = [total + rate * (until - clock) for total, rate in zip(totals, rates, strict=True)]
            if (clock := until) == changes[-1][0]:
                _, sign, span = changes.pop()
                rates = [rate + sign * it for rate, it in zip(rates, (1, span.cpus, span.gpus), strict=True)]
        found.append(Spent(totals[0], None, None) if run.written_by == "Ray" else Spent(*totals))
    return found


def records_of(run: History, objective: Objective, now: float) -> list[Record]:
    """A sweep's result counts from its trial's end, and a trainer's from its report. The last is the best."""
    records: list[Record] = []
    for result in _reports(run, objective) if run.kind == "train" else _trials(run, objective, now):
        if not records or objective.signed(result.value) > objective.signed(records[-1].value):
            records.append(result)
    confirmation = run.state.confirmation
    if confirmation and (winner := confirmation.winner) and objective == run.spec.objective:
        assert winner.result and winner.mean is not None
        spans = (span for job in run.all_jobs for span in _spans_of(run, job, now))
        records.append(Record(max(span.end for span in spans), winner.result, winner.mean))
    return records


def contenders(run: History, objective: Objective) -> list[Standing]:
    """The search's trials, best first, without those that no score could make its best, such as failed."""
    entries = (it._replace(placing=None) for it in entries_of(run, run.searched(), objective))
    scored = [it for it in ranked(run.spec, entries) if it.kind == FINITE]
    return [it for it in scored if it[:4] == scored[0][:4]]


def _trials(run: History, objective: Objective, now: float) -> list[Record]:
    jobs = run.searched()
    # The repeats of one config have their mean only when the last of them has ended.
    configs = {job: key or job for job, key in zip(jobs.values("id"), jobs.values("config_key"), strict=True)}
    ends = dict.fromkeys(configs.values(), 0.0)
    for job in jobs:
        ends[configs[job.id]] = max([ends[configs[job.id]], *(it.end for it in _spans_of(run, job, now))])
    found = (
        Record(ends[configs[it.job]], it.job, objective.signed(it.mean)) for it in contenders(run, objective)
    )
    return sorted(found, key=lambda record: record.t)


def _reports(run: History, objective: Objective) -> Iterator[Record]:
    for job in run.all_jobs[:1]:  # The others validate its checkpoints.
        for row in run.rows(job):
            value = metric_of(run.state, job, row, objective.metric)
            if row.report.checkpoint is not None:
                value = metrics_of(run, row).get(objective.metric, value)
            if is_number(value):
                yield Record(row.report.t, job.id, value)


def total_spent(run: History, now: float) -> Spent:
    return spent_by(run, [math.inf], now)[0]

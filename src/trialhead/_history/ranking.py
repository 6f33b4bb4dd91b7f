"""Ranks a run's trials as a caller asks, and says why none is the best."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trialhead._core.rows import metric_of, result_of
from trialhead._core.score import FINITE, NAN, SCOPES, Entry, entry_of, placed, rank_of, ranked, standings
from trialhead._core.state import Job, Row
from trialhead._history.catalog import JobList
from trialhead._history.history import History
from trialhead._model.checks import check_objectives, near_match
from trialhead._model.specs import Mode, Objective
from trialhead._model.units import count_of
from trialhead._model.values import flatten

_SEARCHED_FOR_KEYS = 2000


def check_mode(mode: Any) -> Mode:
    if mode not in ("min", "max"):
        raise ValueError(f"mode must be 'min' or 'max', not {mode!r}.")
    return "min" if mode == "min" else "max"


def check_scope(scope: str) -> None:
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {', '.join(map(repr, SCOPES))}, not {scope!r}.")


def entries_of(
    run: History, jobs: Iterable[Job], objective: Objective, scope: str = "last"
) -> Iterator[Entry]:
    """The run's own score is in its catalog, so ranking by that loads no job."""
    own = run.spec.objective
    if not (isinstance(jobs, JobList) and scope == "last" and own and own.metric == objective.metric):
        return (entry_of(run, job, objective, scope) for job in jobs)
    scores = (None if value is None else objective.signed(value) for value in jobs.values("value"))
    entries = map(
        Entry, jobs.values("id"), jobs.indexes, jobs.values("status"), jobs.values("config_key"), scores
    )
    return (placed(run.state, it, objective) for it in entries) if run.state.confirmation else entries


def best_job(
    run: History, jobs: Iterable[Job], objective: Objective, scope: str = "last", finite_only: bool = True
) -> Job | None:
    best = max(standings(run.spec, entries_of(run, jobs, objective, scope), finite_only), default=None)
    return run.every_job[best.job] if best and best.kind >= (FINITE if finite_only else NAN) else None


def best_jobs(run: History, jobs: JobList, objective: Objective, scope: str, count: int) -> list[Job]:
    """Best first, of those with a finite score. A config that was repeated or confirmed comes once."""
    configs = dict(zip(jobs.values("id"), jobs.values("config_key"), strict=True))
    best: dict[str, str] = {}
    for standing in ranked(run.spec, entries_of(run, jobs, objective, scope)):
        if standing.kind == FINITE and len(best) < count:
            trial, _ = run.state.confirms(standing.job) or (standing.job, None)
            best.setdefault(configs.get(trial) or trial, standing.job)
    return [run.every_job[job] for job in best.values()]


def pareto_front(run: History, jobs: JobList, *objectives: Objective) -> list[Job]:
    """Those that no other beats in all, from the worst by the first. Failed ones count only if all failed."""
    from trialhead._core.pareto import Front

    return Front(run, jobs, objectives).jobs()[::-1]


def objectives_of(run: History, metric: Any, mode: Any) -> list[Objective]:
    """What a caller wants a front of. By default the run's own, whose modes may be left out."""
    own = {it.metric: it.mode for it in (*run.spec.objectives, *filter(None, [run.spec.objective]))}
    if metric is None and mode is None and not own:
        raise ValueError(
            "A front needs objectives, and the run has none. Pass lists of metrics and of modes, here or to "
            "TuneConfig."
        )
    metric = list(own) if metric is None else metric
    if mode is None and isinstance(metric, (list, tuple)) and all(it in list(own) for it in metric):
        mode = [own[it] for it in metric]
    check_objectives(metric, mode)
    return list(map(Objective, metric, mode))


def own_mode(run: History, metric: str | None) -> Mode | None:
    """Which way the run says that this metric is better."""
    own = (*filter(None, [run.spec.objective]), *run.spec.objectives)
    return next((it.mode for it in own if it.metric == metric), None)


def why_no_front(run: History, jobs: JobList, objectives: Sequence[Objective]) -> str:
    for objective in objectives:
        if best_job(run, jobs, objective) is None:
            return why_no_best(run, jobs, objective)
    return "No trial has a finite value of every objective."


def best_row(run: History, job: Job, objective: Objective) -> Row | None:
    ranks = (
        (rank_of(metric_of(run.state, job, it, objective.metric), objective), it) for it in run.rows(job)
    )
    return max((it for it in ranks if it[0][0] > NAN), key=lambda it: it[0], default=(None, None))[1]


def why_no_best(run: History, jobs: JobList, objective: Objective, scope: str = "last") -> str:
    """A sentence for when `best_job` found nothing."""
    metric, delimiter = objective.metric, run.spec.delimiter
    scores = [it.score for it in entries_of(run, jobs, objective, scope) if it.score is not None]
    if scores:
        what = "NaN" if all(map(math.isnan, scores)) else "NaN or infinite"
        which = "the only trial" if len(scores) == 1 else f"all {count_of(len(scores), 'trial')}"
        return f"{metric!r} was {what} in {which}{'' if len(scores) == len(jobs) else ' that reported it'}."
    reporting = jobs.where("row_count")[:_SEARCHED_FOR_KEYS]
    if not reporting:
        failed = len(jobs.among("status", "ERROR"))
        return f"No trial reported anything ({count_of(len(jobs), 'trial')}, {failed} failed)."
    keys: set[Any] = set()
    for job in reporting:
        value = flatten(result_of(run.state, job, job.last_row), delimiter).get(metric)
        if value is not None:
            return f"{metric!r} is not a number: trial {job.id} reported {value!r:.80}."
        keys.update(flatten(job.last_row.report.metrics, delimiter))
    return f"No trial reported {metric!r}. {name_the_keys(metric, keys)}"


def name_the_keys(wanted: str, keys: Iterable[Any]) -> str:
    names = sorted(map(str, keys))
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    near = near_match(wanted, names)
    return f"The reported keys are {listed or 'none'}." + (f" Did you mean {near!r}?" if near else "")

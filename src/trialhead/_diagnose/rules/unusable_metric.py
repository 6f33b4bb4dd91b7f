"""A metric that nothing can be learnt from: missing, NaN, or optimised the wrong way."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import groupby, islice
from operator import not_

from trialhead._core.rows import metric_of, recent_numbers
from trialhead._core.state import Job
from trialhead._diagnose import wording as w
from trialhead._diagnose.contrast import shared_trait
from trialhead._diagnose.curves import curve_of
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import as_reported, completed, ids, thinned
from trialhead._history.catalog import JobList
from trialhead._history.history import History
from trialhead._model.checks import near_match
from trialhead._model.metric_names import usual_mode
from trialhead._model.specs import Objective, Severity
from trialhead._model.units import count_of, listing
from trialhead._model.values import flatten

CODE = "search-not-learning"
MIN_TRIALS = 3
WORRYING_SHARE = 0.25
MAX_EARLIER_VALUES = 5000  # To learn how long a metric is usually missing.
_USUAL_CAUSES = "Look for too high a learning rate, a division by zero or log(0), or NaN in the data."


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    objective = run.spec.objective
    if objective is None or run.kind != "tune":
        yield from _gone_wrong(run)
        for each in run.spec.objectives:
            yield from _wrong_way(run, each, completed(run))
        return
    # A run that strict checking has ended has no finished trial, and still shows the fault.
    every = run.all_jobs
    reporting = completed(run) if facts.outcome != "failed" else every.where("row_count")
    silent = every.where("row_count", not_).among("reason", "finished")
    jobs = every.at([*reporting.indexes, *silent.indexes])
    missing = jobs.where("value", lambda last: last is None)
    diverged = jobs.where("value", lambda last: last is not None and not math.isfinite(last))
    fine = jobs.without(missing).without(diverged) if missing or diverged else jobs
    if missing:
        yield _missing(run, objective, missing, fine, _severity(facts, len(missing), len(jobs)), len(jobs))
    if diverged:
        yield _diverged(run, objective, diverged, fine, _severity(facts, len(diverged), len(jobs)), len(jobs))
    yield from _wrong_way(run, objective, fine)


def _severity(facts: Facts, bad: int, count: int) -> Severity:
    if bad == count and (bad >= MIN_TRIALS or facts.outcome != "running"):
        return "error"
    return "warning" if bad >= MIN_TRIALS and bad >= WORRYING_SHARE * count else "info"


def _missing(
    run: History, objective: Objective, jobs: JobList, fine: JobList, severity: Severity, count: int
) -> Finding:
    metric, job = objective.metric, jobs[0]
    keys = sorted(
        {
            str(key)
            for it in jobs[:20]
            for row in run.rows(it)[-3:]
            for key in flatten(row.report.metrics, run.spec.delimiter)
        }
    )
    reported = (metric_of(run.state, job, row, metric) for row in reversed(run.rows(job)))
    near, found = near_match(metric, keys), next((it for it in reported if it is not None), None)
    fix = f"Report it in every trial:\ntune.report({{{metric!r}: ...}})"
    if found is not None:
        evidence = f"{w.capital(w.name(run, job))} reported {w.value(found, 80)}, which is not a number."
        fix = f"Report one number:\ntune.report({{{metric!r}: float(...)}})"
    elif keys:
        evidence = f"What was reported instead: {listing(keys, 10)}."
        if near and not fine:
            fix = f"Use one spelling in both places, such as:\nTuneConfig(metric={near!r})"
    else:
        evidence = f"{w.capital(w.names(run, jobs))} ended without a report."
    trait = shared_trait(run, jobs, fine)
    return Finding(
        CODE,
        severity,
        f"{w.capital(w.share_of_trials(len(jobs), count))} gave no number for {metric!r}, the metric to "
        "optimise.",
        (evidence, *([trait.describe(len(jobs), "reported it")] if trait else [])),
        fix,
        ids(jobs),
        {"missing": len(jobs), "near_match": near},
        topic="missing",
    )


def _diverged(
    run: History, objective: Objective, jobs: JobList, fine: JobList, severity: Severity, count: int
) -> Finding:
    metric, job = objective.metric, jobs[0]
    kinds = set(map(_kind, jobs.values("value")))
    what, curve = " or ".join(sorted(kinds)), curve_of(run, job, objective)
    course = "never had a finite value"
    if curve.scores:
        course = (
            f"had {w.value(as_reported(curve.scores[-1], objective))} at iteration {curve.times[-1]:g}, then "
            "no finite value"
        )
    evidence = [f"{w.capital(w.name_and_config(run, job))} {course}."]
    fix = _USUAL_CAUSES
    if trait := shared_trait(run, jobs, fine):
        evidence.append(trait.describe(len(jobs), "stayed finite"))
        fix = f"Keep {trait.condition} out of param_space." if trait.is_worth_avoiding else fix
    if fine:
        evidence.append("Such trials rank below all others, and are never the best result.")
    return Finding(
        CODE,
        severity,
        f"{metric!r} ended as {what} in {w.share_of_trials(len(jobs), count)}.",
        tuple(evidence),
        fix,
        ids(jobs),
        {"nan_trials": len(jobs)},
        topic="nan",
    )


def _kind(value: float | None) -> str:
    return "NaN" if value != value else "infinite"


def _gone_wrong(run: History) -> Iterator[Finding]:
    """Training, or a sweep with nothing to rank by: any metric that has stopped being finite."""
    every = run.all_jobs.where("row_count")
    found = [(job, *it) for job in thinned(every) for it in _lost_metrics(run, job)]
    if not found:
        return
    job, metric, last, place = min(found, key=lambda it: (it[0].index, usual_mode(it[1]) != "min"))
    jobs = list({it[0].id: it[0] for it in found}.values())
    evidence = [f"{w.capital(w.name_and_config(run, job))} never had a finite {metric!r}."]
    if place is not None:
        row = run.rows(job)[place]
        evidence = [
            f"{w.capital(w.name_and_config(run, job))} had {w.value(metric_of(run.state, job, row, metric))} "
            f"at report {row.report.iteration}, then no finite value."
        ]
        later = enumerate(run.rows(job)[place + 1 :], place + 1)
        lost_at = next(at for at, it in later if isinstance(metric_of(run.state, job, it, metric), float))
        kept = [it for it in map(run.every_checkpoint.__getitem__, job.checkpoints) if it.rows <= lost_at]
        evidence += [f"The last kept checkpoint from before that is {it.path}." for it in kept[-1:]]
    if others := sorted({it[1] for it in found} - {metric}):
        evidence.append(f"Also not finite: {listing(others)}.")
    if len(jobs) > 1:
        evidence.append(f"A metric is not finite in {w.names(run, jobs[1:])} either.")
    yield Finding(
        "metric-not-finite",
        "warning",
        f"{metric!r} was {_kind(last)} when {w.name(run, job)} last reported it.",
        tuple(evidence),
        _USUAL_CAUSES,
        ids(jobs),
        {
            "metric": metric,
            "last_finite_report": None if place is None else run.rows(job)[place].report.iteration,
        },
    )


def _lost_metrics(run: History, job: Job) -> Iterator[tuple[str, float, int | None]]:
    """Each with its latest value, and the index of the row that has its last finite one."""
    for metric, last in recent_numbers(run.state, run.rows(job), job.row_count).items():
        if math.isfinite(last) or not isinstance(metric, str):
            continue
        newest_first = zip(range(job.row_count - 1, -1, -1), reversed(run.rows(job)), strict=True)
        values = ((place, metric_of(run.state, job, row, metric)) for place, row in newest_first)
        numbers = ((place, math.isfinite(it)) for place, it in values if isinstance(it, (int, float)))
        found = next(((lost, place) for lost, (place, is_finite) in enumerate(numbers) if is_finite), None)
        if found is None:
            if usual_mode(metric) == "min" or (run.spec.objective and run.spec.objective.metric == metric):
                yield metric, last, None
            continue
        # NaN may stand for "not measured in this step". Then it has been missing for as long before.
        earlier = [is_finite for _, is_finite in islice(numbers, MAX_EARLIER_VALUES)]
        gaps = [len(list(gap)) for is_finite, gap in groupby(earlier) if not is_finite]
        if found[0] > max(gaps, default=0):
            yield metric, last, found[1]


def _wrong_way(run: History, objective: Objective, jobs: JobList) -> Iterator[Finding]:
    """Only where both the metric's name and the trials' curves say so."""
    other = "min" if objective.mode == "max" else "max"
    if usual_mode(objective.metric) != other:
        return
    curves = [
        curve_of(run, job, objective) for job in thinned(jobs.where("row_count", lambda count: count > 2), 50)
    ]
    curves = [curve for curve in curves if len(curve.scores) > 2]
    worse = [curve for curve in curves if curve.scores[-1] < curve.scores[0]]
    if len(worse) < MIN_TRIALS or len(worse) < 0.9 * len(curves):
        return
    cure = f"metric={objective.metric!r}, mode={other!r}"
    if run.spec.objective is None:
        modes = {it.metric: it.mode for it in run.spec.objectives} | {objective.metric: other}
        cure = f"metric={list(modes)}, mode={list(modes.values())}"
    first, last = (w.value(as_reported(worse[0].scores[at], objective)) for at in (0, -1))
    yield Finding(
        CODE,
        "warning",
        f"mode={objective.mode!r} looks reversed: the search favours the trials with the worst "
        f"{objective.metric!r}.",
        (
            f"It {'fell' if other == 'min' else 'rose'} with training in {len(worse)} of the "
            f"{count_of(len(curves), 'trial')} looked at, as from {first} to {last} in "
            f"{w.name(run, worse[0].job)}.",
        ),
        "Optimise it the other way. If a scheduler or searcher has the mode, take it out there:\n"
        f"TuneConfig({cure})",
        facts={"mode": other},
        topic="mode",
    )

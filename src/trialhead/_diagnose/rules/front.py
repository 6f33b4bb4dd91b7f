"""Under several objectives: trials that lack one, and a front that tells little."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.pareto import scores_of, unbeaten
from trialhead._core.score import score
from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import as_reported, completed, ids, thinned
from trialhead._history.history import History
from trialhead._history.ranking import why_no_best
from trialhead._model.specs import Objective
from trialhead._model.units import listing

CODE = "search-not-learning"
MIN_TRIALS = 10
MOST_ON_THE_FRONT = 0.9


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    objectives = run.spec.objectives
    jobs = run.all_jobs.at(thinned(completed(run).indexes)) if objectives else run.all_jobs[:0]
    for objective in objectives:
        missing = jobs.at(job.index for job in jobs if score(run, job, objective) is None)
        if missing and objective != run.spec.objective:  # Another rule has that one.
            yield Finding(
                CODE,
                "error" if len(missing) == len(jobs) and facts.outcome != "running" else "warning",
                f"{w.capital(w.share_of_trials(len(missing), len(jobs)))} gave no number for "
                f"{objective.metric!r}, and such a trial can't be on the front.",
                (f"Among those: {why_no_best(run, missing, objective)}",),
                f"Report it in every trial:\ntune.report({{{objective.metric!r}: ...}})",
                ids(missing),
                {"metric": objective.metric, "missing": len(missing)},
                topic=f"missing {objective.metric}",
            )
    points = {job.id: scores for job in jobs if (scores := scores_of(run, job, objectives))}
    if len(distinct := set(points.values())) < MIN_TRIALS:
        return
    columns = dict(zip(objectives, zip(*distinct, strict=True), strict=True))
    if constant := [it for it, column in columns.items() if len(set(column)) == 1]:
        value = w.value(as_reported(columns[constant[0]][0], constant[0]))
        yield Finding(
            "objective-constant",
            "warning",
            f"{constant[0].metric!r} was {value} in {w.share_of_trials(len(points), len(points))}, so it "
            "plays no part in the front.",
            fix="Check that it is measured for each config. If it does not vary, leave it out:\n"
            + _config_of([it for it in objectives if it not in constant]),
            facts={"metric": constant[0].metric},
        )
    elif facts.outcome != "running":
        front = {points[job] for job in unbeaten(points)}
        of_all = f"of {len(distinct):,} different results" + " looked at" * (len(jobs) < len(completed(run)))
        names = listing([repr(it.metric) for it in objectives], len(objectives))
        if len(front) == 1:
            summary = f"One {of_all} is the best in {names} at once, so the run shows no trade-off."
            yield Finding("no-trade-off", "info", summary, trials=tuple(unbeaten(points)))
        elif len(front) >= MOST_ON_THE_FRONT * len(distinct):
            yield Finding(
                "front-too-wide",
                "info",
                f"{len(front):,} {of_all} are on the front, so {names} rule out few configs.",
                fix="To choose one, keep the results of `pareto()` that meet your limits, and take the best.",
            )


def _config_of(objectives: list[Objective]) -> str:
    metric, mode = [it.metric for it in objectives], [it.mode for it in objectives]
    return "TuneConfig(metric={!r}, mode={!r})".format(*((metric, mode) if metric[1:] else (*metric, *mode)))

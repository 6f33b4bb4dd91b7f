"""The run in a few numbers, and its findings."""

from __future__ import annotations

from collections import Counter
from typing import Any

from trialhead._core.state import Job
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, cell, finite, identity
from trialhead._diagnose.trials import search_facts, thinned
from trialhead._model.resources import describe, total
from trialhead._present.tables import chosen_values, label_of, reported_values, state_word
from trialhead._present.text import one_line, printable
from trialhead._present.why import verdict, why

MAX_POINTS = 1000
MAX_LINKED_TRIALS = 6
MAX_VALUES = 12


def head(run: FollowedRun, query: Query) -> dict[str, Any]:
    """What every view needs."""
    state, best, objective = run.state, run.board.best(), run.state.spec.objective
    first = next(iter(state.jobs.values()), None)
    trainer = first if state.kind == "train" else None
    return {
        "name": one_line(run.view.name),
        "kind": state.kind,
        "outcome": run.view.standing,
        "began_at": state.created.t if state.created else None,
        "elapsed_s": state.elapsed_s(run.now()),
        "counts": Counter(map(state_word, run.view.jobs())),
        "planned": state.spec.planned_jobs,
        "objective": objective and {"metric": objective.metric, "mode": objective.mode},
        "best": best and _ranked(run, best),
        "failed_but_better": (failed := run.board.failed_but_better()) and _ranked(run, failed),
        "metrics": run.metric_names(),
        "first_trial": first and first.id,
        "with_episodes": list(run.with_episodes)[:100],
        "workers": len(trainer.attempts[-1].slots) if trainer and trainer.attempts else 0,
        "reports": trainer.rows[-1].report.iteration if trainer and trainer.rows else 0,
        "unreadable": [printable(text) for text in run.view.unreadable],
    }


def _ranked(run: FollowedRun, job: Job) -> dict[str, Any]:
    objective, standing = run.state.spec.objective, run.board.standing_of(job)
    assert objective and standing
    return {**identity(job), "value": finite(objective.signed(standing.mean)), "repeats": standing.repeats}


def findings(run: FollowedRun, query: Query) -> dict[str, Any]:
    found, jobs = why(run.view), run.state.jobs if run.state.kind == "tune" else {}
    return {
        "verdict": verdict(found),
        "findings": [
            {
                "key": f"{it.code}/{it.topic}",
                "code": one_line(it.code),
                "severity": it.severity,
                "summary": one_line(it.summary),
                "evidence": [printable(text) for text in it.evidence],
                "fix": printable(it.fix),
                "trials": [identity(jobs[job]) for job in it.trials[:MAX_LINKED_TRIALS] if job in jobs],
                "more_trials": max(0, len(it.trials) - MAX_LINKED_TRIALS),
            }
            for it in found
        ],
    }


def overview(run: FollowedRun, query: Query) -> dict[str, Any]:
    state = run.state
    shown = run.board.best() if state.kind == "tune" else next(iter(state.jobs.values()), None)
    config = chosen_values(state, shown) if shown else {}
    latest = reported_values(state, shown.rows[-1]) if shown and shown.rows else {}
    numbers = [(key, value) for key, value in latest.items() if isinstance(value, (int, float))]
    return {
        "config": [(one_line(str(key)), cell(value)) for key, value in list(config.items())[:MAX_VALUES]],
        "latest": [(one_line(str(key)), cell(value)) for key, value in numbers[:MAX_VALUES]],
        "checkpoints": sum(it.state == "present" for it in state.checkpoints.values()),
        "restarts": sum(max(0, len(job.attempts) - 1) for job in state.jobs.values()),
        "progress": _progress(run),
        "about": _about(run),
    }


def _progress(run: FollowedRun) -> dict[str, Any] | None:
    """Each trial's latest value in the order of submission, and the records among those that could win."""
    if run.state.spec.objective is None:
        return None
    pairs = ((job, finite(run.board.value_of(job))) for job in run.state.jobs.values())
    scored = [(job, value) for job, value in pairs if value is not None]
    standings = {job.id: it for job, _ in scored if (it := run.board.standing_of(job))}
    best = max(standings.values(), default=None)
    records: list[tuple[Job, float]] = []
    for job, value in scored:
        it = standings[job.id]
        could_win = best and (it.did_not_fail, it.is_settled) == (best.did_not_fail, best.is_settled)
        if could_win and (not records or it.mean > standings[records[-1][0].id].mean):
            records.append((job, value))
    shown = {job.index: (job, value) for job, value in (*thinned(scored, MAX_POINTS), *records)}
    return {
        "points": [{**identity(job), "x": job.index, "y": value} for job, value in shown.values()],
        "records": [(job.index, _ranked(run, job)["value"]) for job, _ in records],
        "last": scored[-1][0].index if scored else 0,
        "total": len(scored),
    }


def _about(run: FollowedRun) -> list[tuple[str, str]]:
    state, search = run.state, search_facts(run.state)
    started = state.drivers[-1].started if state.drivers else None
    linked = [f"{label_of(job)}: {uri}" for job in state.jobs.values() for uri in job.linked_runs]
    facts = {
        "Code": started and started.code_name,
        "Searcher": search.get("searcher"),
        "Scheduler": search.get("scheduler"),
        "Engine": started and f"{started.engine}: {describe(total(it.resources for it in state.nodes))}",
        "Stored at": run.view.address,
        "Started by": state.created and state.created.parent_run,
        "Inner runs": linked and f"{len(linked):,}, each listed with its trial",
        "Stopped": run.view.outcome in ("interrupted", "failed") and run.view.stop_reason,
    }
    return [(label, one_line(str(value), 400)) for label, value in facts.items() if value]

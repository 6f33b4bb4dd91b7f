"""Runs and their trials as rows of plain values, for `trialhead.runs` and the commands alike."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from trialhead._core.score import FINITE, standings
from trialhead._core.state import Job
from trialhead._history.catalog import JobList
from trialhead._history.compute import records_of
from trialhead._history.errors import final_failure
from trialhead._history.folders import open_any_run, runs_in
from trialhead._history.frames import flat, metrics_of
from trialhead._history.history import History
from trialhead._history.parents import curve_before
from trialhead._history.ranking import check_mode, entries_of, name_the_keys, own_mode, pareto_front
from trialhead._model.errors import TrialheadError
from trialhead._model.specs import Objective
from trialhead._model.values import Values
from trialhead._present.tables import state_word
from trialhead._storage import Storage, map_in_threads

RUN_COLUMNS = (
    *(
        "name",
        "kind",
        "state",
        "best",
        "metric",
        "mode",
        "best_trial",
        "front",
        "trials",
        "failed",
        "started",
    ),
    *("elapsed_s", "stop_reason", "error", "sweeps", "written_by", "path"),
    *("confirmed_seeds", "best_low", "best_high"),
)
ENDING_COLUMNS = ("state", "stop_reason", "error")
_STEP_COLUMNS = ("training_iteration", "time_total_s")
TRIAL_COLUMNS = ("id", *ENDING_COLUMNS, *_STEP_COLUMNS)
REPORT_COLUMNS = ("id", *_STEP_COLUMNS)
_RL_LOOP = "rl_training"  # All that tells an RL run which was stored without `RunSpec.trainer`.


def kind_of(run: History) -> str:
    if run.kind != "train" or not run.drivers:
        return run.kind
    return run.spec.trainer or ("rl" if run.drivers[-1].started.code_name == _RL_LOOP else "train")


def trials_of(run: History) -> JobList:
    """A trainer is one trial. Its other jobs validate checkpoints."""
    return run.all_jobs[:1] if run.kind == "train" else run.jobs()


def own_objective(run: History) -> Objective | None:
    return run.spec.objective or (Objective("reward", "max") if kind_of(run) == "rl" else None)


def objective_of(run: History, metric: str | None, mode: str | None) -> Objective | None:
    """What the caller leaves out is the run's. None if neither names anything."""
    own = own_objective(run)
    if metric is None and mode is None:
        return own
    metric = metric or (own.metric if own else run.spec.metric)
    mode = mode or own_mode(run, metric) or (own.mode if own and own.metric == metric else None)
    if metric is None:
        raise ValueError(f"{run.address} has no metric of its own. Give a metric as well as the mode.")
    if mode is None:
        raise ValueError(
            f"{run.address} does not say if {metric!r} is to rise or fall. Give a mode: min or max."
        )
    return Objective(metric, check_mode(mode))


def check_reported(run: History, metric: str) -> None:
    """A run that has not reported yet passes."""
    keys: set[Any] = set()
    for job in trials_of(run):
        for row in run.rows(job):
            keys.update(_STEP_COLUMNS, metrics_of(run, row))
            if metric in keys:
                return
    if keys:
        raise ValueError(f"{run.address} never reported {metric!r}. {name_the_keys(metric, keys)}")


def best_of(run: History, objective: Objective) -> tuple[str, float] | None:
    """The trial and its value: the one that `get_best_result` picks, or a trainer's best report."""
    if run.kind == "train":
        return next(((it.job, it.value) for it in records_of(run, objective, 0.0)[-1:]), None)
    best = max(standings(run.spec, entries_of(run, run.jobs(), objective)), default=None)
    return (best.job, objective.signed(best.mean)) if best and best.kind == FINITE else None


def notes_of(run: History) -> list[str]:
    """What was guessed about the run, and what could not be read."""
    guesses = run.drivers[-1].started.search.get("guesses", ()) if run.drivers else ()
    return [*guesses, *run.unreadable]


def run_row(run: History, objective: Objective | None, now: float) -> Values:
    trials, created = trials_of(run), run.state.created
    best_trial, best = (objective and best_of(run, objective)) or (None, None)
    confirmation = run.state.confirmation if objective == run.spec.objective else None
    winner = confirmation.winner if confirmation else None
    failed = trials.among("status", "ERROR")
    errors = [*run.unreadable[:1], *(ending_of(job)["error"] for job in failed[:1])]
    return {
        "name": _name_of(run.storage) + run.address.removeprefix(run.storage.uri),
        "kind": kind_of(run),
        "state": run.standing,
        "best": best,
        "metric": objective.metric if objective else run.spec.metric,
        "mode": objective and objective.mode,
        "best_trial": best_trial,
        "front": len(pareto_front(run, trials, *run.spec.objectives)) if run.spec.objectives else None,
        "trials": len(trials),
        "failed": len(failed),
        "started": created and created.t,
        "elapsed_s": run.state.elapsed_s(run.clock(now)),
        "stop_reason": None if run.damage else run.stop_reason and run.stop_reason.message,
        "error": next(iter(errors), None),
        "sweeps": len(run.state.sweeps),
        "written_by": run.written_by,
        "path": run.address,
        "confirmed_seeds": winner.n if winner else 0,
        "best_low": winner and winner.low,
        "best_high": winner and winner.high,
    }


def list_runs(root: Storage) -> list[Values]:
    """Oldest first. A run that can't be read has a row that says why."""
    rows = map_in_threads(_listed, runs_in(root), 1 if root.local_root else root.transfers)
    return sorted(rows, key=lambda row: (row["started"] is None, row["started"] or 0.0))


def _listed(folder: Storage) -> Values:
    try:
        run = open_any_run(folder.path, folder, tolerant=True)
        return run_row(run, own_objective(run), time.time())
    except (TrialheadError, OSError, ValueError) as error:
        known = {"name": _name_of(folder), "state": "unreadable", "error": str(error), "path": folder.uri}
        return dict.fromkeys(RUN_COLUMNS) | known


def _name_of(folder: Storage) -> str:
    """A copied or renamed run still has its first name in its journal."""
    return folder.path.rpartition("/")[2] or folder.uri


def ending_of(job: Job) -> dict[str, str | None]:
    failure = final_failure(job)
    reason = job.reason.message if job.ended and job.reason else None
    return {"state": state_word(job), "stop_reason": reason, "error": failure.message if failure else None}


def confirms_of(run: History, job: Job) -> dict[str, str | None]:
    """Where the run confirms its leaders, a column for the one that this trial runs again."""
    confirms = run.state.confirms(job.id)
    return {"confirms": confirms[0] if confirms else None} if run.state.confirmation else {}


def trial_rows(run: History) -> Iterator[Values]:
    """Each metric has its latest value, since a loop may report its metrics in turns."""
    own = own_objective(run)
    for job in trials_of(run):
        latest: Values = {}
        for row in run.rows(job):
            metrics = metrics_of(run, row)
            if own and own.metric in latest and not isinstance(metrics.get(own.metric), (int, float)):
                metrics.pop(own.metric, None)  # Ranking passes it over too.
            latest |= metrics
        steps = (job.last.report.iteration, job.last.report.total_s) if job.last else (0, None)
        ending = ending_of(job) | ({"state": "unknown"} if run.outcome == "unknown" else {})
        ending |= confirms_of(run, job)
        config = flat(run, {"config": job.result_config}) if job.result_config else {}
        parent = {"parent": job.parent.trial, "parent_run": job.parent.run} if job.parent else {}
        yield _joined(
            {"id": job.id, **ending, **parent, **dict(zip(_STEP_COLUMNS, steps, strict=True)), **config},
            latest,
        )


def report_rows(run: History) -> Iterator[Values]:
    """A continued trial's begin with its parents' reports, which say whose they are in `inherited_from`."""
    for job in trials_of(run):
        for point in curve_before(run, job):
            ours = {"id": job.id, "training_iteration": point.iteration, "time_total_s": point.total_s}
            yield _joined(ours | {"inherited_from": point.result["trial_id"]}, point.metrics())
        for row in run.rows(job):
            ours = {
                "id": job.id,
                "training_iteration": row.report.iteration,
                "time_total_s": row.report.total_s,
            }
            yield _joined(ours, metrics_of(run, row))


def _joined(ours: Values, metrics: Values) -> Values:
    """A metric with the name of one of our columns, such as "error", becomes "metric/error"."""
    for key, value in metrics.items():
        ours[f"metric/{key}" if key in ours and key not in _STEP_COLUMNS else key] = value
    return ours

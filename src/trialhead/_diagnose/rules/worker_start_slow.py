"""Workers that are alive, and long in reaching the user's code."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts, fatal
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import failed, ids, jobs_of, notes
from trialhead._history.history import History
from trialhead._model.units import count_of, format_duration

CODE = "worker-start-slow"
WORTH_A_NOTE_S = 5.0
_SPEED_UP = "Move slow imports and downloads into your function, or keep the environment on a local disk."


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    timed_out = [case for case in failed(run, "start") if "worker_start_timeout_s" in case.failure.facts]
    slow = notes(run, CODE)
    # On a cluster, the worker that checks a node may time out before any job has started.
    ending = fatal(facts, "WorkerStartError") or {}
    if timed_out or "worker_start_timeout_s" in ending:
        known = timed_out[-1].failure.facts if timed_out else ending
        message = timed_out[-1].failure.message if timed_out else w.first_line(ending["detail"], 400)
        limit = known["worker_start_timeout_s"]
        longer = max(60, round(limit * 4))
        yield Finding(
            CODE,
            "error" if not timed_out or any(case.is_final for case in timed_out) else "warning",
            f"A worker was not ready within worker_start_timeout_s={limit:g}.",
            (message,),
            f"{_SPEED_UP} Or allow more time:\ntrialhead.init(worker_start_timeout_s={longer})",
            ids(jobs_of(run, timed_out)),
            {"phase": known.get("phase"), "worker_start_timeout_s": longer},
            announced=True,
        )
    elif slow:
        jobs, last = [run.every_job[note.job] for note in slow if note.job], slow[-1].reason.facts
        evidence = [
            f"After {format_duration(last['s'])}, a worker on {last['node']} was alive, and was "
            f"{last['phase']}."
        ]
        took = [it.t - a.started_at for job in jobs for a in job.attempts for it in a.workers.values()]
        if took:
            evidence.append(f"The slowest was ready after {format_duration(max(took))}.")
        yield Finding(
            CODE,
            "warning",
            f"{count_of(len(slow), 'worker')} took over {format_duration(last['s'])} to start.",
            tuple(evidence),
            _SPEED_UP,
            ids(jobs),
            {"phase": last["phase"]},
            announced=True,
        )
    elif facts.outcome == "running":
        starting = [job for job in run.state.live.values() if not job.attempts[-1].workers]
        if starting and (waited := now - starting[0].attempts[-1].started_at) >= WORTH_A_NOTE_S:
            summary = f"{w.names(run, starting)} got resources {format_duration(waited)} ago"
            yield Finding(
                CODE,
                "info",
                w.sentence(f"{summary}, and no worker is ready yet"),
                ("If this lasts 30 s, the driver records what the worker is doing.",),
                trials=ids(starting),
            )

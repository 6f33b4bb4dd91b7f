"""A sweep's Pareto front, for its summary."""

from __future__ import annotations

from trialhead._core.pareto import scores_of
from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._history.leaderboard import Leaderboard, spread_of
from trialhead._history.ranking import why_no_front
from trialhead._model.units import count_of, listing
from trialhead._present.tables import chosen_values, label_of
from trialhead._present.text import format_pairs, one_line, printable

MAX_SHOWN = 7


def front_text(run: History, board: Leaderboard) -> str:
    objectives, front = run.spec.objectives, board.front()
    if not front:
        return "none. " + printable(why_no_front(run, run.jobs(), objectives))
    named = listing([f"{one_line(it.metric)} ({it.mode})" for it in objectives], len(objectives))
    lines = [f"{count_of(len(front), 'trial')} that no other beats in {named}"]
    lines += [_line(run, job) for job in spread_of(front, MAX_SHOWN)]
    lines += [f"and {len(front) - MAX_SHOWN:,} more between these"] * (len(front) > MAX_SHOWN)
    return "\n".join(lines)


def _line(run: History, job: Job) -> str:
    pairs = zip(run.spec.objectives, scores_of(run, job, run.spec.objectives) or (), strict=True)
    values = format_pairs({it.metric: it.signed(score) for it, score in pairs})
    config = f" ({format_pairs(chosen)})" if (chosen := chosen_values(run, job)) else ""
    return f"{values} in trial {label_of(job)}{config}" + ", which failed" * (job.status == "ERROR")

"""One moment of a run, ready to be drawn. Making it costs the same for ten trials and for a million."""

from __future__ import annotations

from typing import NamedTuple

from trialhead._core.state import RunState
from trialhead._history.leaderboard import Leaderboard
from trialhead._model.units import count_of, format_duration
from trialhead._present.summary import best_text
from trialhead._present.tables import (
    Table,
    chosen_values,
    report_table,
    reported_values,
    state_word,
    trial_table,
    worth_showing,
)
from trialhead._present.text import format_pairs, one_line

_QUIET_S = 1.0  # An estimate made sooner than this is mostly noise.


class Frame(NamedTuple):
    done: float | None  # From 0 to 1, if the end is known.
    counts: str
    clock: str
    best: str
    waiting: str
    table: Table | None

    def line(self) -> str:
        return " | ".join(part for part in (self.counts, self.clock, self.best, self.waiting) if part)


class Framer:
    def __init__(self, state: RunState, now: float) -> None:
        self.board = Leaderboard(state)
        self._state, self._began, self._ended_before = state, now, _ended(state)
        self.work_began: float | None = None  # The engine starts only once, so that is no part of the pace.

    def frame(self, now: float, rows: int) -> Frame:
        state = self._state
        clock = format_duration(now - self._began)
        waiting = self._waiting()
        if state.kind == "train":
            return self._training_frame(clock, waiting, rows)
        ended, planned, budget = _ended(state), state.spec.planned_jobs, state.spec.time_budget_s
        done = [ended / planned] if planned else []
        left = []
        worked_s = now - (self.work_began or self._began)
        if planned and ended > self._ended_before and worked_s > _QUIET_S:
            left.append((planned - ended) * worked_s / (ended - self._ended_before))
        if budget:
            done.append(state.elapsed_s(now) / budget)
            left.append(budget - state.elapsed_s(now))
        if left and min(left) >= 1:
            clock += f", about {_roughly(min(left))} left"
        counts = f"{ended:,}/{planned:,} done" if planned else f"{ended:,} done"
        if failed := state.counts.get("ERROR"):
            counts += f" ({failed:,} failed)"
        for status, word in (("RUNNING", "running"), ("PAUSED", "paused")):
            if state.counts.get(status):
                counts += f", {state.counts[status]:,} {word}"
        warmup = state.plugins.get("warmup")
        if warmup and warmup["has"] < warmup["needs"] and state.live:
            counts += f", searcher warming up ({warmup['has']}/{warmup['needs']} results)"
        best = ""
        if (job := self.board.best()) is not None:
            best = f"best {best_text(state, self.board, job)}"
            best += f" ({format_pairs(chosen_values(state, job))})" if job.config else ""
        table = self.table(now, rows) if rows and state.jobs else None
        return Frame(min(1.0, max(done)) if done else None, counts, clock, best, waiting, table)

    def table(self, now: float, rows: int) -> Table:
        return trial_table(self._state, worth_showing(self._state, self.board, rows), self.board, now)

    def _training_frame(self, clock: str, waiting: str, rows: int) -> Frame:
        state = self._state
        job = next(iter(state.jobs.values()), None)
        if job is None:
            return Frame(None, "starting", clock, "", waiting, None)
        counts = state_word(job)
        if job.live is not None:
            ready = len(job.live.workers)
            counts = f"{count_of(ready, 'worker')} running" if ready else "workers starting"
            counts += f", attempt {job.live.number}" if job.live.number > 1 else ""
        if not job.rows:
            return Frame(None, counts, clock, "", waiting, None)
        if rows:
            return Frame(None, counts, clock, "", waiting, report_table(state, job, min(rows, 8)))
        latest = (
            f"report {job.rows[-1].report.iteration}: {format_pairs(reported_values(state, job.rows[-1]))}"
        )
        return Frame(None, counts, clock, latest, waiting, None)

    def _waiting(self) -> str:
        """Queueing behind one's own trials is normal, and not worth a line."""
        job = next(iter(self._state.pending.values()), None)
        if job is None or job.wait is None:
            return ""
        if self._state.live and job.wait.kind in ("resources", "concurrency", "scheduler"):
            return ""
        return f"waiting for {one_line(job.wait.detail)}"


def _ended(state: RunState) -> int:
    return state.counts.get("TERMINATED", 0) + state.counts.get("ERROR", 0)


def _roughly(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3570 else format_duration(seconds)

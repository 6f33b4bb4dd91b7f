"""A run under a batch system: it stops in order before its job ends, and says why nodes go."""

from __future__ import annotations

from collections import Counter

from trialhead._core.attempt import stimuli as st
from trialhead._core.state import Job
from trialhead._driver.admission import MAX_DEMAND
from trialhead._driver.executor import Executor
from trialhead._driver.run import Run
from trialhead._driver.signals import DriverSignals
from trialhead._engines.protocol import BatchJob, EarlierRun, Ending
from trialhead._model import events as ev
from trialhead._model.resources import Request
from trialhead._model.specs import Failure, Reason
from trialhead._model.units import format_duration

FRUITLESS_NODES = 3
_ROUTINE = ("time-limit", "preempted", "requeued")


class BatchWatch:
    def __init__(self, run: Run, executor: Executor, signals: DriverSignals) -> None:
        self._run, self._executor, self._signals = run, executor, signals
        self._job = run.workers.engine.job
        self._has_progressed = False
        self._fruitless: Counter[tuple[str, int | None]] = Counter()
        if news := run.workers.engine.news:
            news.on_news, news.still_to_come = self._on_news, self._still_to_come
        if self._job:
            self._begin(self._job)

    def _begin(self, job: BatchJob) -> None:
        run = self._run
        assert run.state.created
        run.readers.append(self._observe)
        self._signals.on_signal = self._on_signal
        job.begin(EarlierRun(run.storage.parent().uri, run.view.name, run.state.created.run_id), self._end)
        for warning in job.warnings:
            run.note("warning", "batch-job", warning)

    def conclude(self, is_finished: bool) -> None:
        """Once each job has saved, or has had its chance."""
        if self._job is None:
            return
        ending = self._signals.ending
        if outlook := self._job.conclude(is_finished, self._has_progressed, ending is not None):
            self._note(outlook)

    def _on_signal(self) -> None:
        assert self._job
        if ending := self._job.explain_signal():
            self._end(ending)

    def _end(self, ending: Ending) -> None:
        assert self._job
        self._signals.end_for(ending, exits=not self._job.is_interactive)

    def _observe(self, event: ev.Event) -> None:
        if type(event) is ev.JobEnded:
            self._has_progressed = True
        elif type(event) is ev.CheckpointCommitted:
            owner = self._run.view.every_checkpoint[event.checkpoint].job
            self._has_progressed |= not _starts_over(self._run.view.every_job[owner])

    def _still_to_come(self, request: Request) -> int:
        """A searcher shows only its next trial."""
        state = self._run.state
        if state.search_ended or all(job.request != request for job in state.pending.values()):
            return 0
        planned, at_once, waiting = state.spec.planned_jobs, state.spec.max_concurrent, len(state.pending)
        unmade = MAX_DEMAND if planned is None else planned - state.jobs_made
        turns = MAX_DEMAND if at_once is None else at_once - len(state.live) - waiting
        return min(unmade, turns, MAX_DEMAND - waiting)

    def _note(self, news: Reason) -> None:
        self._run.note("info" if news.kind in _ROUTINE else "warning", news.kind, news.message, **news.facts)

    def _on_news(self, news: Reason) -> None:
        self._note(news)
        for gang in list(self._run.gangs.values()) if news.kind == "time-limit" else ():
            if news.facts["node"] in gang.attempt.nodes:
                self._executor.feed(gang, self._at_time_limit(gang.job, news.facts["limit_s"]))

    def _at_time_limit(self, job: Job, limit_s: float) -> st.Stimulus:
        """It moves to another node, which is no preemption. But it must not take node after node for ever."""
        attempt = job.attempts[-1]
        place = job.id, None if _starts_over(job) else attempt.resume_from
        self._fruitless[place] += self._run.now() - attempt.started_at >= limit_s / 4
        if self._fruitless[place] < FRUITLESS_NODES:
            return st.Shutdown(Reason("interrupted", "its node reached its time limit"))
        message = (
            f"It has run into the time limit of {format_duration(limit_s)} {self._fruitless[place]} times, "
            "and each time began at the same point."
        )
        hint = "Report checkpoints and load them with get_checkpoint(), or raise Slurm's --time."
        return st.Fail(Failure("timeout", message, hint=hint))


def _starts_over(job: Job) -> bool:
    """Whether its latest attempt had a checkpoint to go on from, and never asked for it."""
    attempt = job.attempts[-1]
    return attempt.resume_from is not None and not attempt.checkpoint_requested and not job.linked_runs

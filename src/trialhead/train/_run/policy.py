"""Train as the runtime sees it: one gang, retried from its latest checkpoint, and its validations."""

from __future__ import annotations

import datetime
import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from trialhead._checkpoints import Checkpoint, checkpoint_at
from trialhead._core.pool import Pool
from trialhead._core.retention import overlaps
from trialhead._core.state import Attempt, Job, Row
from trialhead._driver.jobs import Jobs
from trialhead._driver.policy import Plan
from trialhead._driver.run import Run
from trialhead._history import History, error_of
from trialhead._model import events as ev
from trialhead._model.resources import Request
from trialhead._model.specs import Reason
from trialhead._model.units import listing
from trialhead._worker import session
from trialhead._worker.payload import Payload
from trialhead.train._run.outline import changed_keys, outline_of
from trialhead.train._run.validations import Validations
from trialhead.train.config import TrainRunContext, _call_hooks, _EarlierReport
from trialhead.train.validation import ValidationConfig

JOB = "train"
MAX_CHANGES_SHOWN = 10


class TrainPolicy:
    def __init__(
        self,
        run: Run,
        jobs: Jobs,
        context: TrainRunContext,
        request: Request,
        payload: Payload,
        validation: ValidationConfig | None,
        reporters: int | None,
    ) -> None:
        self._run, self._state, self._jobs, self._context = run, run.state, jobs, context
        self._request, self._payload, self._reporters = request, payload, reporters
        self._has_callbacks = bool(context.run_config.callbacks)
        self._validations = Validations(run, jobs, validation, context.run_config._env(), payload.sources)
        self._is_resumed = JOB in run.view.every_job
        self._heard: list[Row] = []  # The rows of this fit() that the callbacks have had.
        self._looked_for_room_at = time.monotonic()
        run.objects.hide(context.run_config._env())  # Output and errors may quote these too.
        self._config = outline_of(context.train_loop_config, run.objects.secrets)
        if self._is_resumed and (trial := session.current()):
            self._refuse_another_trials_run(trial.launch.job)

    def _refuse_another_trials_run(self, trial_id: str) -> None:
        """The sweep would rank this trial's config by what another one trained."""
        assert self._state.created
        changed = changed_keys(self._run.view.every_job[JOB].result_config, self._config)
        if changed and self._state.created.parent_job != trial_id:
            raise ValueError(
                f"{self._run.storage.uri} was trained outside this trial, with another "
                f"{listing(list(changed), MAX_CHANGES_SHOWN)}. Give each trial's trainer a name of its own: "
                'RunConfig(name=f"train-{tune.get_context().get_trial_id()}").'
            )

    def begin(self) -> None:
        now, config = time.time(), self._config
        if self._is_resumed:
            reason = Reason("resumed", "a trainer was fitted under the same name")
            self._run.record(ev.JobReopened(now, JOB, reason))
            self._run.record(ev.JobChanged(now, JOB, reason, config, self._request))
            self._note_changes(
                "config-changed",
                "train_loop_config has changed since the last report: {}. Earlier rows and checkpoints keep "
                "the config that made them. A new name starts afresh.",
            )
        else:
            self._run.record(ev.JobSubmitted(now, JOB, self._run.view.name, "", self._request, config))
        self._validations.begin()

    def observe(self, event: ev.Event) -> None:
        match event:
            case ev.Reported(checkpoint=None) if self._has_callbacks:
                self._run.when_flushed(partial(self._after_report, self._state.jobs[event.job].last_row))
            case ev.CheckpointCommitted():
                checkpoint = self._run.view.every_checkpoint[event.checkpoint]
                if event.awaits_validation is not None:
                    self._validations.submit(checkpoint)
                if self._has_callbacks and checkpoint.row:
                    self._run.when_durable(partial(self._after_report, checkpoint.row))
            case ev.AttemptStarted(job="train"):
                self._announce(event)
            case ev.AttemptEnded(job="train") if event.failure and self._has_callbacks:
                errors = errors_by_rank(self._run.view, self._run.view.every_job[JOB].attempts[-1])
                self._run.when_flushed(partial(self._call, "after_exception", worker_exceptions=errors))
            case ev.JobEnded() if event.job != JOB:
                self._validations.on_ended(self._run.view.every_job[event.job])

    def advance(self) -> bool:
        self._grow_if_there_is_room()
        self._validations.refuse_hopeless_waits(self._run.view.every_job[JOB])
        return bool(self._state.pending or self._state.live)

    def candidates(self) -> Iterator[Job]:
        if JOB in self._state.pending:
            yield self._run.view.every_job[JOB]
        if validation := self._validations.next_job():
            yield validation

    def plan(self, job: Job) -> Plan:
        if job.id != JOB:
            return self._validations.plan(job)
        return Plan(
            self._payload,
            pickle.dumps(None),
            self._state.spec.retries,
            self._name_checkpoint,
            env=self._context.run_config._env(),
            gang=True,
            reporters=self._reporters,
        )

    def answer(self, job: Job, question: Any, reply: Callable[[Any], None]) -> None:
        self._validations.answer(self._run.view.every_job[JOB], question, reply)

    def end(self) -> None:
        if JOB in self._run.view.every_job and self._run.view.every_job[JOB].status == "TERMINATED":
            self._note_changes(
                "config-unused",
                "The loop reported nothing under the new train_loop_config ({}), so the result is the "
                "earlier one, with the earlier config. To train with the new one, give the run a new name.",
            )

    def _note_changes(self, code: str, message: str) -> None:
        if changed := changed_keys(self._run.view.every_job[JOB].result_config, self._config):
            shown = [f"{key} from {old!r} to {new!r}" for key, (old, new) in changed.items()]
            text = message.format(listing(shown, MAX_CHANGES_SHOWN))
            self._run.note("warning", code, text, JOB, keys=list(changed))

    def _name_checkpoint(self, job: Job, name: str | None) -> str:
        if not name:
            return f"checkpoint_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S.%f}"
        # Replacing or deleting the outer one would take the inner one with it.
        kept = (self._run.view.every_checkpoint[number].path for number in job.checkpoints)
        if other := next((path for path in kept if path != name and overlaps(path, name)), None):
            instead = f"{name.replace('/', '-')}.{self._state.checkpoints_made}"
            message = f"Checkpoints can't be nested, as {name} and {other} would be. Using {instead}."
            self._run.note("warning", "checkpoint-renamed", message, JOB)
            return instead
        return name

    def _announce(self, event: ev.AttemptStarted) -> None:
        if self._is_resumed and event.resume_from is not None:
            path = self._run.view.every_checkpoint[event.resume_from].path
            message = (
                f"Resuming {self._run.view.name} from {path}, since a run of that name is stored in "
                f"{self._run.storage.uri}. A new name starts afresh."
            )
            self._run.note("info", "resumed", message, JOB, checkpoint=event.resume_from, path=path)
            trial, job = session.current(), self._state.jobs[JOB]
            if trial and self._state.created and self._state.created.parent_job == trial.launch.job:
                self._run.when_flushed(
                    partial(self._after_resume, list(self._run.view.rows(job)[: job.rewind_to]))
                )
        self._is_resumed = False
        if len(event.slots) < (most := len(self._request.bundles)):
            message = f"Attempt {event.attempt} has {len(event.slots)} of up to {most} workers: no more fit."
            self._run.note("info", "elastic", message, JOB, workers=len(event.slots))

    def _grow_if_there_is_room(self) -> None:
        job, interval = (
            self._run.view.every_job[JOB],
            self._context.scaling_config.elastic_resize_monitor_interval_s,
        )
        if job.live is None or len(job.live.slots) == len(self._request.bundles):
            return
        if time.monotonic() - self._looked_for_room_at >= interval:
            self._looked_for_room_at = time.monotonic()
            nodes = self._jobs.nodes()
            # Room that was there at the start, and wasn't granted, is someone else's.
            if nodes != self._state.nodes and len(Pool(nodes).place(self._request) or ()) > len(
                job.live.slots
            ):
                self._jobs.restart_at_next_checkpoint(job, Reason("resize", "there is room for more workers"))

    def _after_report(self, row: Row) -> None:
        if self._heard and self._heard[-1].attempt.number < row.attempt.number:
            now, start = row.attempt, row.attempt.start_iteration
            kept = [it for it in self._heard if it.attempt is now or it.report.iteration <= start]
            if redone := len(self._heard) - len(kept):
                self._call("_before_redo", reports=redone)
            self._heard = kept
        self._heard.append(row)
        metrics, checkpoint = self._contents(row.report)
        self._call("after_report", metrics=metrics, checkpoint=checkpoint)

    def _after_resume(self, rows: list[Row]) -> None:
        earlier = [_EarlierReport(it.report.t, it.report.step_s, *self._contents(it.report)) for it in rows]
        self._call("_after_resume", earlier=earlier)

    def _contents(self, report: ev.Reported) -> tuple[list[dict[str, Any]], Checkpoint | None]:
        metrics = self._run.objects.revive([report.metrics, *report.other_ranks])
        stored = None if report.checkpoint is None else self._run.view.every_checkpoint[report.checkpoint]
        return metrics, checkpoint_at(self._run.storage, stored.path) if stored else None

    def _call(self, hook: str, **arguments: Any) -> None:
        if self._has_callbacks:
            self._has_callbacks = False  # One that raises ends the run, and none is called again.
            _call_hooks(self._context, hook, **arguments)
            self._has_callbacks = True


def errors_by_rank(run: History, attempt: Attempt) -> dict[int, Exception]:
    failures = (attempt.failure, *attempt.later_failures) if attempt.failure else ()
    return {failure.rank: error_of(run, failure) for failure in failures}

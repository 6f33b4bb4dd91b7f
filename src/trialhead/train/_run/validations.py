"""Runs each checkpoint's validation as a job of its own, one at a time, and answers who waits for them."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from trialhead._core.state import Job, StoredCheckpoint
from trialhead._driver.jobs import Jobs
from trialhead._driver.policy import Plan
from trialhead._driver.run import Run
from trialhead._model import events as ev
from trialhead._model.errors import InfeasibleRequestError
from trialhead._model.resources import Slot
from trialhead._model.specs import Reason, RetryLimits
from trialhead._project import code
from trialhead.train._run.program import CheckpointsQuery, ValidationProgram
from trialhead.train.validation import ValidationConfig, ValidationTaskConfig

_PREFIX = "validation-"
_STATUSES = {
    None: "COMMITTED",
    "pending": "PENDING_VALIDATION",
    "validated": "VALIDATED",
    "timeout": "VALIDATION_TIMEOUT",
    "failed": "VALIDATION_FAILED",
}


class Validations:
    def __init__(
        self, run: Run, jobs: Jobs, config: ValidationConfig | None, env: dict[str, str], sources: bytes
    ) -> None:
        self._run, self._state, self._jobs, self._config, self._env = run, run.state, jobs, config, env
        self._waiters: dict[Callable[[Any], None], bool] = {}  # Each reply, and whether it has a timeout.
        self._held_by_waiters: tuple[Slot, ...] = ()
        if config:
            self._payload = code.pack(
                ValidationProgram(config.fn), "The validation function", {"fn": config.fn}
            )
            self._payload.sources = sources

    def begin(self) -> None:
        if self._config:
            self._jobs.check(self._config._request(), "ray_remote_kwargs")
        for checkpoint in self._run.view.every_checkpoint.values():
            if checkpoint.validation != "pending":
                continue
            job = self._run.view.every_job.get(f"{_PREFIX}{checkpoint.id}")
            if job and job.ended:
                self.on_ended(job)
            elif self._config and checkpoint.state == "present":
                self.submit(checkpoint)
            elif job:
                self._jobs.end(job, Reason("skipped", "its checkpoint or the validation_config is gone"))
            else:
                self._record(checkpoint, "failed", {}, "its checkpoint or the validation_config is gone")

    def submit(self, checkpoint: StoredCheckpoint) -> None:
        assert self._config
        if (name := f"{_PREFIX}{checkpoint.id}") not in self._run.view.every_job:
            self._run.record(ev.JobSubmitted(time.time(), name, name, "validation", self._config._request()))

    def next_job(self) -> Job | None:
        if any(name.startswith(_PREFIX) for name in self._state.live):
            return None
        return next((job for name, job in self._state.pending.items() if name.startswith(_PREFIX)), None)

    def plan(self, job: Job) -> Plan:
        assert self._config
        checkpoint, default = self._checkpoint_of(job), self._config.task_config or ValidationTaskConfig()
        task = self._run.objects.revive(checkpoint.validation_values)
        timeout_s = default.timeout_s if task["timeout_s"] is None else task["timeout_s"]
        return Plan(
            self._payload,
            cloudpickle.dumps((checkpoint.path, {**(default.fn_kwargs or {}), **task["fn_kwargs"]})),
            RetryLimits(worker=self._config._retries()),
            lambda job, name: "",
            env=self._env,
            timeout_s=None if timeout_s == -1 else timeout_s,
            timeout_setting="timeout_s",
        )

    def on_ended(self, job: Job) -> None:
        checkpoint = self._checkpoint_of(job)
        if job.returned is not None:
            self._record(checkpoint, "validated", job.returned["value"], "")
        else:
            timed_out = job.failure is not None and job.failure.cause == "timeout"
            self._record(checkpoint, "timeout" if timed_out else "failed", {}, str(job.reason))
            message = f"The validation of {checkpoint.path} failed, and training goes on: {job.reason}"
            self._run.note("warning", "validation-failed", message, job.id)

    def answer(self, training: Job, query: CheckpointsQuery, reply: Callable[[Any], None]) -> None:
        if not (query.validated and self._config and self._any_pending(training)):
            self._respond(training, reply)
            return
        self._waiters[reply] = query.timeout_s is not None
        if query.timeout_s is not None:
            self._run.reactor.call_later(query.timeout_s, partial(self._give_up, training, reply))
        self._run.wake()

    def refuse_hopeless_waits(self, training: Job) -> None:
        """Ranks must not wait for ever for a validation, or a trainer inside it, that waits for them."""
        held = training.live.slots if training.live and not all(self._waiters.values()) else ()
        if held != self._held_by_waiters:
            self._held_by_waiters = held
            self._jobs.set_blocked(held)
        if not self._config or not held:
            return
        try:
            self._jobs.check(self._config._request(), "ray_remote_kwargs", held)
            self._jobs.check_nested(held)
        except InfeasibleRequestError:
            error = RuntimeError(
                "Validation needs resources that the waiting workers hold. Ask for less in ray_remote_kwargs "
                "or in the trainer that it fits, or use consistency_mode=COMMITTED."
            )
            for reply in [reply for reply, has_timeout in self._waiters.items() if not has_timeout]:
                del self._waiters[reply]
                reply(error)

    def _give_up(self, training: Job, reply: Callable[[Any], None]) -> None:
        if self._waiters.pop(reply, False):
            self._respond(training, reply)

    def _respond(self, training: Job, reply: Callable[[Any], None]) -> None:
        kept = map(self._run.view.every_checkpoint.__getitem__, training.checkpoints)
        reply([(c.path, self._run.objects.revive(c.metrics()), _STATUSES[c.validation]) for c in kept])

    def _record(
        self, checkpoint: StoredCheckpoint, outcome: Any, metrics: dict[str, Any], error: str
    ) -> None:
        self._run.record(ev.CheckpointValidated(time.time(), checkpoint.id, outcome, metrics, error))
        self._jobs.prune(checkpoint)
        if not self._any_pending(training := self._run.view.every_job[checkpoint.job]):
            while self._waiters:
                self._respond(training, self._waiters.popitem()[0])

    def _any_pending(self, training: Job) -> bool:
        return any(
            self._run.view.every_checkpoint[number].validation == "pending" for number in training.checkpoints
        )

    def _checkpoint_of(self, job: Job) -> StoredCheckpoint:
        return self._run.view.every_checkpoint[int(job.id.removeprefix(_PREFIX))]

"""Runs each checkpoint's validation as a job of its own, one at a time, and answers who waits for them."""

from __future__ import annotations

from functools import partial
from typing import Any

import cloudpickle

from trialhead._core.attempt.state import Rules
from trialhead._core.state import Job, StoredCheckpoint
from trialhead._driver.policy import Plan
from trialhead._driver.run import RunView
from trialhead._model import commands as cmd
from trialhead._model.errors import InfeasibleRequestError
from trialhead._model.resources import Slot
from trialhead._model.specs import Reason, RetryLimits
from trialhead._model.values import Values
from trialhead._project import code
from trialhead.train._run.program import CheckpointsQuery, ValidationProgram
from trialhead.train.validation import ValidationConfig, ValidationTaskConfig

JOB = "train"  # The gang's. Every other job of the run is a validation.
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
        self, run: RunView, config: ValidationConfig | None, env: dict[str, str], sources: bytes
    ) -> None:
        self._run, self._state, self._config, self._env = run, run.state, config, env
        self._waiters: dict[cmd.Caller, bool] = {}  # With whether each has a timeout.
        self._held_by_waiters: tuple[Slot, ...] = ()
        if config:
            self._payload = code.pack(
                ValidationProgram(config.fn), "The validation function", {"fn": config.fn}
            )
            self._payload.sources = sources

    def begin(self) -> cmd.Commands:
        if self._config:
            self._run.check(self._config._request(), "ray_remote_kwargs")
        gone = "its checkpoint or the validation_config is gone"
        for checkpoint in self._run.view.every_checkpoint.values():
            if checkpoint.validation != "pending":
                continue
            job = self._run.view.every_job.get(f"{_PREFIX}{checkpoint.id}")
            if job and job.ended:
                yield from self.on_ended(job)
            elif self._config and checkpoint.state == "present":
                yield from self.submit(checkpoint)
            elif job:
                yield cmd.Stop(job.id, Reason("skipped", gone), cancel=True)
            else:
                yield from self._record(checkpoint, "failed", {}, gone)

    def submit(self, checkpoint: StoredCheckpoint) -> cmd.Commands:
        assert self._config
        if (name := f"{_PREFIX}{checkpoint.id}") not in self._run.view.every_job:
            yield cmd.Submit(name, name, "validation", self._config._request())

    def next_job(self) -> Job | None:
        if any(name != JOB for name in self._state.live):
            return None
        return next((job for name, job in self._state.pending.items() if name != JOB), None)

    def plan(self, job: Job) -> Plan:
        assert self._config
        checkpoint, default = self._checkpoint_of(job), self._config.task_config or ValidationTaskConfig()
        task = self._run.objects.revive(checkpoint.validation_values)
        timeout_s = default.timeout_s if task["timeout_s"] is None else task["timeout_s"]
        arguments = cloudpickle.dumps((checkpoint.path, {**(default.fn_kwargs or {}), **task["fn_kwargs"]}))
        rules = Rules(
            RetryLimits(worker=self._config._retries()), None if timeout_s == -1 else timeout_s, "timeout_s"
        )
        return Plan(self._payload, arguments, rules, lambda job: "", self._env)

    def on_ended(self, job: Job) -> cmd.Commands:
        checkpoint = self._checkpoint_of(job)
        if job.returned is not None:
            yield from self._record(checkpoint, "validated", job.returned["value"], "")
        else:
            timed_out = job.failure is not None and job.failure.cause == "timeout"
            yield from self._record(checkpoint, "timeout" if timed_out else "failed", {}, str(job.reason))
            message = f"The validation of {checkpoint.path} failed, and training goes on: {job.reason}"
            yield cmd.Note("warning", "validation-failed", message, job.id)

    def answer(self, caller: cmd.Caller, query: CheckpointsQuery) -> cmd.Commands:
        if not (query.validated and self._config and self._any_pending()):
            yield self._reply(caller)
            return
        self._waiters[caller] = query.timeout_s is not None
        if query.timeout_s is not None:
            self._run.reactor.call_later(query.timeout_s, partial(self._give_up, caller))
        self._run.wake()

    def refuse_hopeless_waits(self) -> cmd.Commands:
        """Ranks must not wait for ever for a validation, or a trainer inside it, that waits for them."""
        live = self._run.view.every_job[JOB].live
        held = live.slots if live and not all(self._waiters.values()) else ()
        if held != self._held_by_waiters:
            self._held_by_waiters = held
            yield cmd.Block(held)
        if not self._config or not held:
            return
        try:
            self._run.check(self._config._request(), "ray_remote_kwargs", held)
        except InfeasibleRequestError:
            error = RuntimeError(
                "Validation needs resources that the waiting workers hold. Ask for less in ray_remote_kwargs "
                "or in the trainer that it fits, or use consistency_mode=COMMITTED."
            )
            for caller in [caller for caller, has_timeout in self._waiters.items() if not has_timeout]:
                del self._waiters[caller]
                yield cmd.Reply(caller, error)

    def _give_up(self, caller: cmd.Caller) -> None:
        if self._waiters.pop(caller, False):
            self._run.issue(self._reply(caller))

    def _reply(self, caller: cmd.Caller) -> cmd.Reply:
        revive = self._run.objects.revive
        return cmd.Reply(
            caller, [(c.path, revive(c.metrics()), _STATUSES[c.validation]) for c in self._kept()]
        )

    def _record(
        self, checkpoint: StoredCheckpoint, outcome: Any, metrics: Values, error: str
    ) -> cmd.Commands:
        yield cmd.Validate(checkpoint.id, outcome, metrics, error)
        if self._waiters and not self._any_pending():
            while self._waiters:
                yield self._reply(self._waiters.popitem()[0])

    def _kept(self) -> list[StoredCheckpoint]:
        return [self._run.view.every_checkpoint[n] for n in self._run.view.every_job[JOB].checkpoints]

    def _any_pending(self) -> bool:
        return any(checkpoint.validation == "pending" for checkpoint in self._kept())

    def _checkpoint_of(self, job: Job) -> StoredCheckpoint:
        return self._run.view.every_checkpoint[int(job.id.removeprefix(_PREFIX))]

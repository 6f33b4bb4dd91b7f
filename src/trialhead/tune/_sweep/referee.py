"""Shows each event to the stoppers, scheduler, searcher and callbacks, in Ray's order.

A restore sends the journal through the same code, with actions turned off, so plug-ins end up as they were.
"""

from __future__ import annotations

import numbers
from collections import deque
from typing import Any

from trialhead._core.rows import FILLED_IN_KEYS, last_result_of, result_of
from trialhead._core.state import Job
from trialhead._driver.jobs import Jobs
from trialhead._driver.run import Run
from trialhead._model import events as ev
from trialhead._model.checks import near_match
from trialhead._model.errors import TuneError
from trialhead._model.specs import Reason
from trialhead._model.values import flatten
from trialhead.tune._sweep.audience import Audience
from trialhead.tune._sweep.controller import Controller
from trialhead.tune._sweep.hooks import Hooks
from trialhead.tune._sweep.settings import Settings
from trialhead.tune.experiment import Trial
from trialhead.tune.result import DEFAULT_METRIC
from trialhead.tune.schedulers import FIFOScheduler, TrialScheduler


class Referee:
    def __init__(
        self, run: Run, jobs: Jobs, settings: Settings, controller: Controller, hooks: Hooks
    ) -> None:
        self._run, self._state, self._jobs = run, run.state, jobs
        self._settings, self._controller, self._hooks = settings, controller, hooks
        self._source = controller.search_alg
        self._scheduler, self._stopper = settings.scheduler, settings.stopper
        self._audience: Audience | None = None  # During a replay.
        self._required = settings.required_metrics()
        self._unseen_stop_keys = set(settings.stop_at)
        self._queue: deque[ev.Event] = deque()
        self._stopped_on: dict[str, dict[str, Any]] = {}  # With what the scheduler added for the searcher.
        self.arriving: Trial | None = None  # The trial that is being submitted.

    def go_live(self) -> None:
        self._choose_audience()  # So that they know of this driver, on a later restore.
        self._audience = None
        self._scheduler, self._stopper = self._settings.scheduler, self._settings.stopper
        self._controller.replaying = False
        self._controller.clones.restore()
        self._source.go_live()

    def observe(self, event: ev.Event) -> None:
        """What a hook decides is heard after that hook returns, just as it will be on replay."""
        self._queue.append(event)
        if len(self._queue) > 1:
            return
        try:
            while self._queue:
                if self._audience is None or isinstance(self._queue[0], ev.DriverStarted):
                    self._dispatch(self._queue[0])
                else:
                    self._audience.tell(lambda: self._dispatch(self._queue[0]))
                self._queue.popleft()
        finally:
            self._queue.clear()

    def _dispatch(self, event: ev.Event) -> None:
        controller, jobs = self._controller, self._state.jobs
        match event:
            case ev.Reported(checkpoint=None):
                self._on_result(jobs[event.job])
            case ev.CheckpointCommitted():
                self._on_commit(event)
            case ev.JobSubmitted():
                self._on_submitted(event)
            case ev.AttemptStarted():
                self._notify("on_trial_start", jobs[event.job])
                if event.resume_from is not None:
                    self._notify("on_trial_restore", jobs[event.job])
            case ev.AttemptEnded() if jobs[event.job].status == "TERMINATED":
                if not (event.failure and jobs[event.job].awaits_save):
                    self._notify("on_trial_complete", jobs[event.job])
            case ev.JobRequeued() if event.charged:
                self._notify("on_trial_recover", jobs[event.job])
            case ev.JobEnded() if event.outcome != "cancelled":
                self._on_ended(jobs[event.job], event)
            case ev.JobReopened() if event.job not in controller.live:
                trial = controller.live[event.job] = controller.trials.of(jobs[event.job])
                self._scheduler.on_trial_add(controller, trial)
            case ev.SchedulerIdled():
                self._scheduler.on_idle(controller)
            case ev.DriverStarted():
                self._choose_audience()
        if (
            isinstance(event, (ev.JobEnded, ev.AttemptEnded))
            and event.job not in self._state.live
            and jobs[event.job].ended
        ):
            controller.trials.let_go(jobs[event.job])

    def _choose_audience(self) -> None:
        assert self._state.created
        place, settings = (self._state.created.run_id, len(self._state.drivers)), self._settings
        self._audience = Audience(settings.scheduler, settings.stopper, *place)
        self._scheduler, self._stopper = self._audience.scheduler, self._audience.stopper

    def _on_submitted(self, event: ev.JobSubmitted) -> None:
        job, controller = self._state.jobs[event.job], self._controller
        config = self.arriving.config if self.arriving else None
        trial, self.arriving = controller.trials.of(job, self.arriving), None
        if config is not None:
            trial.config = config
        controller.live[job.id] = trial
        if controller.replaying:
            self._source.replay(event)
        self._scheduler.on_trial_add(controller, trial)

    def _on_commit(self, event: ev.CheckpointCommitted) -> None:
        checkpoint = self._state.checkpoints[event.checkpoint]
        job = self._state.jobs[checkpoint.job]
        if checkpoint.row and not self._controller.replaying:
            self._check_score(checkpoint.metrics())
        if checkpoint.row and checkpoint.row.report.checkpoint == checkpoint.id:
            self._on_result(job)
        if self._hooks and not self._controller.replaying:
            self._notify("on_trial_save", job)
            self._notify("on_checkpoint", job, checkpoint=self._controller.trials.of(job).checkpoint)

    def _is_searching(self) -> bool:
        return self._source.searcher is not None or type(self._scheduler) is not FIFOScheduler

    def _needs_no_decision(self, job: Job) -> bool:
        """Building the result is a quarter of a report's cost, and by default no one would look at it."""
        settings, report = self._settings, job.last_row.report
        if (
            self._is_searching()
            or self._stopper
            or settings.stop_at
            or self._hooks
            or job.status != "RUNNING"
        ):
            return False
        if settings.checkpoints.checkpoint_frequency or report.checkpoint is not None:
            return False
        metrics = report.metrics
        if "done" in metrics or "should_checkpoint" in metrics:
            return False
        return all(type(metrics.get(metric)) in (float, int) for metric in self._required)

    def _on_result(self, job: Job) -> None:
        if self._needs_no_decision(job):
            return
        settings, controller = self._settings, self._controller
        trial, live = controller.trials.of(job), not controller.replaying
        resume_from = job.resume_from
        result = result_of(self._state, job, job.last_row)
        del result["config"]
        result = {**self._run.objects.revive(result), "config": trial.config}
        flat = flatten(result, settings.delimiter)
        if live:
            self._check_metrics(job, flat)
        reason = self._stop_reason(job, result, flat)
        if reason and live and not job.ended:
            self._jobs.end(job, reason, settings.saves_at_end)
        elif not reason and job.status == "RUNNING":
            self._ask_scheduler(trial, flat)
        elif job.status == "PAUSED":  # It was paused between two reports.
            controller.save_trial(trial)
        if not live:
            return
        if controller.clones and controller.clones.has_caught_up(job):
            controller.save_trial(trial)
            controller.explain(trial, "yield", "it has made up for a lost checkpoint that a clone needs")
            controller.pause_trial(trial)
            controller.forget_explanation(trial)
        result["done"] = result["done"] or job.ended
        if self._hooks:
            self._show_to_callbacks(job, result)
        frequency = settings.checkpoints.checkpoint_frequency
        due = result.get("should_checkpoint") or (
            frequency and job.last_row.report.iteration % frequency == 0
        )
        # A trial that has just become a clone must not save over the state that it is to take.
        cloned = job.id in controller.clones or job.resume_from != resume_from
        if due and not cloned:
            controller.save_trial(trial)

    def _show_to_callbacks(self, job: Job, result: dict[str, Any]) -> None:
        before = dict(result)
        self._notify("on_trial_result", job, result=result)
        changed = (key for key in result if key not in before or result[key] is not before[key])
        for key in (key for key in changed if key != "should_checkpoint"):
            message = (
                f"A callback set {key!r} in a result that was already recorded, so only later callbacks "
                "see it. To keep it, report it from the trial."
            )
            self._run.note("warning", "result-changed", message)

    def _check_score(self, metrics: dict[str, Any]) -> None:
        """Retention would otherwise fall back on age, and delete the best checkpoint without a word."""
        attribute = self._settings.checkpoints.checkpoint_score_attribute
        if attribute and attribute not in FILLED_IN_KEYS:
            keys = [str(key) for key in flatten(metrics, self._settings.delimiter)]
            if attribute not in keys:
                near = near_match(attribute, keys)
                message = (
                    f"A checkpoint was reported without {attribute!r}, the checkpoint_score_attribute, so it "
                    f"ranks below all that have it.{f' Did you mean {near!r}?' if near else ''}"
                )
                self._run.note("warning", "checkpoint-score-missing", message)

    def _ask_scheduler(self, trial: Trial, flat: dict[str, Any]) -> None:
        controller = self._controller
        decision = self._scheduler.on_trial_result(controller, trial, flat)
        if decision == TrialScheduler.STOP:
            self._stopped_on[trial.trial_id] = flat
            controller.stop_trial(trial)
        elif decision == TrialScheduler.PAUSE:
            controller.pause_trial(trial)
        elif decision not in (TrialScheduler.CONTINUE, TrialScheduler.NOOP):
            raise TuneError(
                f"{type(self._scheduler).__name__}.on_trial_result returned {decision!r}. Return "
                "TrialScheduler.CONTINUE, PAUSE, STOP or NOOP."
            )
        controller.forget_explanation(trial)
        if decision != TrialScheduler.STOP:
            self._source.on_result(trial._job, flat)

    def _stop_reason(self, job: Job, result: dict[str, Any], flat: dict[str, Any]) -> Reason | None:
        self._unseen_stop_keys.difference_update(flat if self._unseen_stop_keys else ())
        if self._stopper and self._stopper(job.id, result):
            name = self._stopper._describe()
            return Reason("stopper", f"{name} stopped it", {"stopper": name})
        for key, limit in self._settings.stop_at.items():
            if flat.get(key) is not None:
                if not isinstance(flat[key], numbers.Real):
                    raise ValueError(
                        f"stop has {key}={limit:g}, but {job.name} reported {flat[key]!r:.80} for that key. "
                        "Report a number, or give stop a function of (trial_id, result)."
                    )
                if flat[key] >= limit:
                    facts = self._run.objects.capture_facts({"key": key, "value": flat[key], "limit": limit})
                    return Reason("stop", f"{key} reached {flat[key]:g}, and stop has {key}={limit:g}", facts)
        return Reason("finished", "it reported done=True") if result["done"] else None

    def _check_metrics(self, job: Job, flat: dict[str, Any]) -> None:
        for metric in self._required:
            if metric in flat:
                continue
            delimiter = self._settings.delimiter
            keys = [str(key) for key in flat if str(key).partition(delimiter)[0] not in FILLED_IN_KEYS]
            if not keys:  # Only a checkpoint, or only `done`.
                return
            if metric == DEFAULT_METRIC:
                raise ValueError(
                    f"mode is set and metric is not, and {job.name} reported {', '.join(keys[:30])} rather "
                    "than a bare number. Name the one to optimise in TuneConfig(metric=...)."
                )
            near = near_match(metric, keys)
            raise ValueError(
                f"{job.name} reported {', '.join(keys[:30])}, but not the metric {metric!r} that the run "
                f"optimises.{f' Did you mean {near!r}?' if near else ''} Report it each time. "
                "If some reports lack it on purpose, set TUNE_DISABLE_STRICT_METRIC_CHECKING=1."
            )

    def _on_ended(self, job: Job, event: ev.JobEnded) -> None:
        controller, failed = self._controller, event.outcome == "failed"
        if trial := controller.live.pop(job.id, None):
            result = self._last_flat_result(trial)
            if (judged := self._stopped_on.pop(job.id, None)) and result:
                result = {**judged, **result}
            # Ray calls this after a scheduler's own STOP too. Ours have no need of it; users' may rely on it.
            ours = self._scheduler.on_trial_complete.__module__.startswith("trialhead.")
            if failed:
                self._scheduler.on_trial_error(controller, trial)
            elif job.ended_from != "RUNNING":
                self._scheduler.on_trial_remove(controller, trial)
            elif not (ours and event.at_report and "by" in event.reason.facts):
                self._scheduler.on_trial_complete(controller, trial, result or {})
            self._source.on_complete(job, None if failed else result, failed)
        if job.live is None:
            self._notify("on_trial_error" if failed else "on_trial_complete", job)
        if self._unseen_stop_keys and job.row_count and not controller.replaying:
            self._name_unseen_stop_keys(job)

    def _name_unseen_stop_keys(self, job: Job) -> None:
        """A key may come late, or from other trials. So only a near miss is named before the sweep's end."""
        is_last = not self._controller.live and not self._controller.more_trials_coming
        flat = flatten(job.last_row.report.metrics, self._settings.delimiter)
        others = {*map(str, flat), *FILLED_IN_KEYS} - self._settings.stop_at.keys()
        ran_its_course = job.reason is not None and job.reason.kind in ("finished", "stop")
        for key in sorted(self._unseen_stop_keys):
            near = near_match(key, others, cutoff=0.85)
            if is_last or (near and ran_its_course):
                self._unseen_stop_keys.remove(key)
                message = f"stop has {key!r}, but no trial has reported that key, so it has stopped none."
                message += f" The nearest that was reported is {near!r}." * bool(near)
                self._run.note("warning", "stop-key-missing", message, key=key)

    def _last_flat_result(self, trial: Trial) -> dict[str, Any] | None:
        if not trial._job.row_count or not self._is_searching():
            return None
        result = {**last_result_of(self._state, trial._job), "config": None}
        return flatten({**self._run.objects.revive(result), "config": trial.config}, self._settings.delimiter)

    def _notify(self, hook: str, job: Job, **arguments: Any) -> None:
        if self._hooks and not self._controller.replaying:
            if is_last := hook in ("on_trial_complete", "on_trial_error"):
                self._run.write_files()  # A callback may read or upload the trial's folder.
            self._hooks.call(hook, trial=self._controller.trials.of(job), **arguments)
            if is_last:
                self._hooks.save_states()

"""What a restore does with each trial that it finds."""

from __future__ import annotations

import time

from trialhead._driver.jobs import Jobs
from trialhead._driver.run import Run
from trialhead._model import events as ev
from trialhead._model.specs import Reason
from trialhead._model.units import count_of
from trialhead.tune.config import ResumeConfig


def reopen_trials(run: Run, jobs: Jobs, config: ResumeConfig) -> None:
    for job in run.view.every_job.values():
        unfinished = job.cancelled or not job.ended
        action = (
            config.unfinished if unfinished else config.errored if job.status == "ERROR" else config.finished
        )
        if action == "skip":
            if not job.ended:
                jobs.end(job, Reason("skipped", "the restore was told to skip it", {"by": "restore"}))
        elif job.ended or (action == "restart" and job.attempts):
            reason = Reason(
                "restored", f"the restore was told to {'restart' if action == 'restart' else 'resume'} it"
            )
            run.record(ev.JobReopened(time.time(), job.id, reason, from_scratch=action == "restart"))
    left = len(run.state.pending) + len(run.state.paused)
    ended = count_of(run.state.jobs_made - left, "trial")
    message = f"Restored {run.view.address}: {ended} ended earlier, and {left} will go on."
    run.note("info", "restored", message)

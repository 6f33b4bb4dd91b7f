"""Carries out what users ask of a live run.

One event records a request and its answer. All that it calls for is then read from the state, on every
turn. So a driver that is killed halfway leaves the rest to the next, and nothing is done twice.
"""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._core.attempt import stimuli as st
from trialhead._core.attempt.state import USER_PAUSED
from trialhead._core.cleaning import Rule, plan_cleaning
from trialhead._core.retention import Deletion
from trialhead._core.state import RunState, Steering
from trialhead._driver.executor import Executor
from trialhead._driver.policy import Policy
from trialhead._driver.run import Inbox, RecordRefusedError, Run
from trialhead._model import commands as cmd
from trialhead._model import events as ev
from trialhead._model.specs import Reason
from trialhead._model.steering import Decision, Request
from trialhead._model.units import count_of

_JOB_STOPPED = Reason("user-stopped", "a user stopped it")
SWEEP_STOPPED = Reason("user-stopped", "a user stopped the sweep")


def steer(run: Run, policy: Policy, executor: Executor, inbox: Inbox) -> None:
    """Answers one request a pass, so that the policy has acted on it before the next is judged."""
    _enforce(run, executor)
    if inbox.taken:
        _answer(run, policy, executor, *inbox.taken.popleft())
        executor.let_policy_hear()
        _enforce(run, executor)
        run.when_durable(lambda: None)  # The sender waits for it, so an object store is written now.


def _answer(run: Run, policy: Policy, executor: Executor, number: int, data: bytes) -> None:
    request_id, secrets = "", run.objects.secrets
    deletions: list[Deletion] = []

    def record(decision: Decision) -> None:
        action, message, job, values, planned = decision
        message = secrets.redact(message)
        run.record(ev.Steered(run.now(), request_id, number, action, message, job, values or {}, planned))

    try:
        request = Request.decode(data)
        request_id = request.id
        if request.action == "clean":
            plan = plan_cleaning(run.view, run.view.catalog.checkpoints_in("present"), Rule(**request.values))
            deletions, count = plan.deletions, count_of(len(plan.deletions), "checkpoint")
            decision = Decision("clean" if deletions else "nothing", f"`trialhead clean` deletes {count}.")
        else:
            decision = policy.steer(request)
    except Exception as error:  # The user's own code may see the values, and no request may end the run.
        cause = "" if type(error) is ValueError else f"The request raised {type(error).__name__}: "
        decision = Decision("refused", f"{cause}{error}")
    try:
        record(decision)
    except RecordRefusedError as error:
        record(Decision("refused", f"The run's journal can't hold these values. {error}"))
    for checkpoint, reason in deletions:  # If a kill cuts this short, the rest just stay.
        executor.ledger.delete(checkpoint, reason)


def _enforce(run: Run, executor: Executor) -> None:
    if (steering := run.state.steering) is None:
        return
    executor.obey(_commands(run.state, steering))
    for gang in list(run.gangs.values()):
        if gang.attempt.is_held != steering.holds(gang.job):
            executor.feed(gang, st.Hold(not gang.attempt.is_held))


def _commands(state: RunState, steering: Steering) -> Iterator[cmd.Command]:
    if steering.stopped and state.search_ended is None:
        yield cmd.EndSearch(SWEEP_STOPPED)
    while steering.to_stop:  # Each leaves the list as it ends.
        job = state.jobs[steering.to_stop[0]]
        if steering.stopped:
            yield cmd.Stop(job.id, SWEEP_STOPPED, cancel=not job.attempts)
        else:
            yield cmd.Stop(job.id, _JOB_STOPPED)
    for job in list(state.pending.values()):
        if job.status == "PENDING" and steering.holds(job) and (job.attempts or job.id in steering.held):
            yield cmd.Pause(job.id, USER_PAUSED)

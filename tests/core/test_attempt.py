"""The attempt's state machine alone: each case feeds it stimuli, and compares what it returns."""

import pytest

from trialhead._core.attempt import effects as fx
from trialhead._core.attempt import stimuli as st
from trialhead._core.attempt.machine import step
from trialhead._core.attempt.state import LiveAttempt, Now, Patience, Phase, Rules
from trialhead._core.state import Attempt, Job
from trialhead._model import events as ev
from trialhead._model import messages as m
from trialhead._model.resources import Request, Slot
from trialhead._model.specs import Failure, Reason, RetryLimits, StoredFile

TRIAL, GANG = Rules(), Rules(gang=True)
WHY = Reason("interrupted", "the driver got SIGTERM")
RAISED = Failure("worker", "ValueError: bad", error_types=("builtins:ValueError",))
DIED = Failure("worker", "Rank 1 was killed by SIGKILL.", 1)
STORED = m.Stored(0, (StoredFile("model", 1),))
GO_ON, CALL = m.Verdict(), [(0, 7)]


def at(seconds):
    return Now(seconds, seconds)


def started(rules=TRIAL, ready=True):
    size = 2 if rules.gang else 1
    job = Job("j", 0, "j", "", "", {}, {}, Request(({},) * size), 0.0, 0.0, status="RUNNING")
    job.attempts = [Attempt(1, 0, 0.0, 0.0, (Slot("node", {}),) * size, None, 0, 0.0)]
    attempt = LiveAttempt.of(job, rules, Patience(start_s=100), 0.0)
    for rank in range(size if ready else 0):
        step(attempt, st.Received(rank, 0, m.Ready(1, "host", "ip")), at(0))
    return attempt


def says(message, rank=0):
    return st.Received(rank, 7, message)


def reports(loss, rank=0, **offer):
    return says(m.Arrive({"loss": loss}, 1.0, m.Offer(**offer) if offer else None), rank)


def row(iteration, loss, **fields):
    return ev.Reported(0, "j", iteration, {"loss": loss}, 1.0, float(iteration), **fields)


def saves(in_background=False):
    """The steps of a lone rank's report with a checkpoint, up to its upload."""
    return [
        (reports(1, in_background=in_background), [fx.BeginCheckpoint(7, None, False)]),
        (st.UploadMayBegin(7, 0, "c"), [fx.Answer(CALL, m.Upload(0, "c", not in_background, False, 0))]),
    ]


COMMITS = (
    says(STORED),
    [fx.Record(row(1, 1, checkpoint=0, upload_s=(0.0,)), [], fx.Commit(0, {0: STORED}, None))],
)


def durable(is_last):
    return st.Durable(CALL, m.Verdict(checkpoint="c"), is_last)


def decided(is_last):
    return st.Decided("c"), [fx.Prune(None), fx.WhenDurable(durable(is_last), after_removals=False)]


# A step is a stimulus with what it must return, a job status that the policy has decided on, or a new time.
CASES = {
    "a plain report is recorded, and answered once that is flushed": (
        TRIAL,
        [(reports(3), [fx.Record(row(1, 3))]), (st.Decided(), [fx.Answer(CALL, GO_ON, once_flushed=True)])],
        Phase.RUNNING,
    ),
    "a stop at a report goes out with the verdict, and the grace ends in a kill": (
        TRIAL,
        [
            (reports(3), [fx.Record(row(1, 3))]),
            "TERMINATED",
            (st.SaveWanted(), []),
            (st.JobStopped(), []),
            (
                st.Decided(),
                [fx.Answer(CALL, m.Verdict(go_on=False, save=True, was_last=True), once_flushed=True)],
            ),
            9,
            (st.Tick(), []),
            10,
            (st.Tick(), [fx.Signal("kill", [0])]),
        ],
        Phase.KILLED,
    ),
    "a stop between reports lets a trial unwind, and a report on its way is not recorded": (
        TRIAL,
        [
            "TERMINATED",
            (st.JobStopped(), [fx.Signal("unwind", [0]), fx.Signal("terminate", [0])]),
            (reports(3), [fx.Answer(CALL, m.Verdict(go_on=False))]),
            (says(m.Finished(RAISED)), []),
        ],
        Phase.STOPPED,
    ),
    "a report with a checkpoint is answered only when that is durable": (
        TRIAL,
        [*saves(), COMMITS, decided(False), (durable(False), [fx.Answer(CALL, m.Verdict(checkpoint="c"))])],
        Phase.RUNNING,
    ),
    "a report behind a background upload returns at once, and is recorded after it": (
        TRIAL,
        [
            *saves(in_background=True),
            (reports(2), [fx.Answer(CALL, GO_ON)]),
            COMMITS,
            (st.Decided("c"), [*decided(False)[1], fx.Record(row(2, 2), [])]),
        ],
        Phase.RUNNING,
    ),
    "an abandoned upload is discarded with its report": (
        TRIAL,
        [
            *saves(),
            (says(m.Abandon(0)), [fx.Discard(0), fx.Answer([], GO_ON)]),
            (reports(2), [fx.Record(row(1, 2))]),
        ],
        Phase.RUNNING,
    ),
    "a shutdown waits for the next checkpoint": (
        TRIAL,
        [
            (st.Shutdown(WHY), [fx.Later(0.5, st.PassOnSigterm())]),
            (st.PassOnSigterm(), [fx.Signal("pass-on", [0])]),
            *saves(),
            COMMITS,
            decided(True),
            (durable(True), [fx.Signal("unwind", [0]), fx.Signal("terminate", [0])]),
        ],
        Phase.STOPPED,
    ),
    "an upload that began before a notice is not the save that the notice calls for": (
        TRIAL,
        [*saves(in_background=True), (says(m.Preempted(by_sigterm=True)), []), COMMITS, decided(False)],
        Phase.RUNNING,
    ),
    "a drain is passed on to a trial, and its deadline replaces that of a SIGTERM": (
        TRIAL,
        [
            (says(m.Preempted(by_sigterm=True)), []),
            (says(m.Preempted(10**15)), [fx.Later(0.5, st.PassOnSigterm())]),
            60,
            (st.Tick(), []),
        ],
        Phase.RUNNING,
    ),
    "a drain leaves a function to reach its next checkpoint": (
        Rules(on_pause="wait"),
        [(says(m.Preempted(10**15)), [])],
        Phase.RUNNING,
    ),
    "a shutdown with a grace of its own outlasts the usual one": (
        TRIAL,
        [(st.Shutdown(WHY, 100), [fx.Later(0.5, st.PassOnSigterm())]), 60, (st.Tick(), [])],
        Phase.RUNNING,
    ),
    "a rank that has had SIGTERM is not sent another": (
        GANG,
        [
            (says(m.Preempted(by_sigterm=True), rank=1), []),
            (st.Shutdown(WHY), [fx.Later(0.5, st.PassOnSigterm())]),
            (st.PassOnSigterm(), [fx.Signal("terminate", [0])]),
            30,
            (st.Tick(), [fx.Signal("kill", [0, 1])]),
        ],
        Phase.STOPPED,
    ),
    "a gang's report waits for every rank": (
        GANG,
        [
            (reports(2, rank=1), []),
            (reports(1), [fx.Record(row(1, 1, other_ranks=({"loss": 2},), barrier_s=(0, 0)), [])]),
        ],
        Phase.RUNNING,
    ),
    "ranks that can never meet are killed": (
        GANG,
        [(reports(1), []), (says(m.Finished(None), rank=1), [fx.Signal("kill", [0, 1])])],
        Phase.KILLED,
    ),
    "the rank that died is blamed, though another's exception came first": (
        GANG,
        [
            (says(m.Finished(RAISED)), [fx.Signal("kill", [1])]),
            (st.Exited(1, DIED), []),
            (st.Exited(0), [fx.AllGone()]),
            (
                st.Close(),
                [fx.Release(False), ev.AttemptEnded(0, "j", DIED, (RAISED,)), fx.CheckStorage(DIED, False)],
            ),
            (st.Interrupt(WHY), []),
        ],
        Phase.CLOSED,
    ),
    "a reusable worker's return ends the attempt and the job": (
        Rules(reusable=True),
        [
            (says(m.Finished(None)), [fx.AllGone()]),
            (st.Close(), [fx.Release(True), ev.AttemptEnded(0, "j"), fx.CheckStorage(None, False)]),
            (
                st.StorageChecked(None, False),
                [
                    ev.JobEnded(0, "j", "finished", Reason("finished", "its function returned")),
                    fx.Prune(None),
                ],
            ),
        ],
        Phase.CLOSED,
    ),
    "an attempt outlasts the workers of its nested run": (
        TRIAL,
        [
            (st.NestedRunChanged(True), []),
            (st.Exited(0, DIED), []),
            (st.NestedRunChanged(False), [fx.AllGone()]),
        ],
        Phase.FAILING,
    ),
    "a redone report takes the place of those that it replaces": (
        TRIAL,
        [
            (reports(3), [fx.Record(row(1, 3))]),
            (st.Decided(), [fx.Answer(CALL, GO_ON, once_flushed=True)]),
            (st.Redo(1, 1.0), []),
            (reports(2), [fx.Record(row(1, 2, replaces=1))]),
        ],
        Phase.RUNNING,
    ),
    "a timeout kills": (
        Rules(timeout_s=5),
        [5, (st.Tick(), []), 6, (st.Tick(), [fx.Signal("kill", [0])])],
        Phase.KILLED,
    ),
}


@pytest.mark.parametrize(("rules", "steps", "phase"), CASES.values(), ids=CASES)
def test_stimuli_give_their_effects(rules, steps, phase):
    attempt, now = started(rules), at(0)
    for each in steps:
        if isinstance(each, str):
            attempt.job.status = each
        elif isinstance(each, int):
            now = at(each)
        else:
            assert step(attempt, each[0], now) == each[1], each[0]
    assert attempt.phase is phase


def test_a_refused_report_is_the_trials_error_and_takes_no_iteration():
    attempt = started()
    step(attempt, reports(1), at(0))
    (answer,) = step(attempt, st.Refused("Too large."), at(0))
    assert (answer.calls, repr(answer.message)) == (CALL, "ValueError('The report was refused. Too large.')")
    assert step(attempt, reports(2), at(0)) == [fx.Record(row(1, 2))]


def test_a_slow_start_is_told_once_and_then_timed_out():
    attempt, slow = started(ready=False), st.StillStarting(0, "host", "importing torch")
    assert step(attempt, st.Tick(), at(30)) == [fx.AskProgress(0)]
    assert "importing torch" in step(attempt, slow, at(30))[0].reason.message
    assert step(attempt, st.Tick(), at(31)) == []
    assert step(attempt, st.Tick(), at(101)) == [fx.AskProgress(0)]
    assert step(attempt, slow, at(101)) == [fx.Signal("kill", [0])]
    assert [failure.cause for failure in attempt.failures] == ["start"]


@pytest.mark.parametrize(
    ("rules", "shutting_down", "wait_s", "cause", "charged"),
    [
        (Rules(RetryLimits(worker=1)), False, 2.0, "worker", "worker"),
        (TRIAL, True, 2.0, "preemption", None),
        (GANG, False, 0.0, "preemption", "preemption"),
    ],
)
def test_what_a_sigterm_with_no_checkpoint_costs(rules, shutting_down, wait_s, cause, charged):
    attempt = started(rules)
    step(attempt, says(m.Preempted(by_sigterm=True)), at(0))
    step(attempt, st.Tick(), at(30))
    assert [step(attempt, st.Exited(rank), at(30)) for rank in sorted(attempt.alive)][-1] == [
        fx.AllGone(wait_s)
    ]
    _, ended, _ = step(attempt, st.Close(shutting_down), at(32))
    requeued, _ = step(attempt, st.StorageChecked(ended.failure, shutting_down), at(32))
    assert (ended.failure.cause, requeued.charged) == (cause, charged)

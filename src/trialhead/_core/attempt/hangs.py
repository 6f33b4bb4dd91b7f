"""Watches a gang that has gone quiet, and takes its stacks before it is killed.

A gang is stuck when no rank reports, enters a collective, computes, moves data, prints or reaches a new line.
A rank that waits for others is not asked about CPU time, since NCCL spins as it waits.
"""

from __future__ import annotations

import math
import re
import signal

from msgspec.structs import replace

from trialhead._core import retries
from trialhead._core.attempt import effects as fx
from trialhead._core.attempt.barrier import name_ranks
from trialhead._core.attempt.evidence import (
    Explanation,
    Seen,
    describe_stacks,
    explain,
    stacks_of,
    whereabouts,
)
from trialhead._core.attempt.inspection import ANSWER_S, FORCED_ANSWER_S
from trialhead._core.attempt.state import STOP_GRACE_S, LateRanks, LiveAttempt, Now, Phase, Quiet, fail
from trialhead._core.attempt.stimuli import Tick
from trialhead._model import messages as m
from trialhead._model.inspection import Stack, Vitals
from trialhead._model.lazy import lazy_pattern
from trialhead._model.specs import Failure, Reason
from trialhead._model.units import format_duration

LOOK_EVERY_S = 15.0
SLOWER_START = 3.0  # Until the first report, the run's pace is not known.
LONGER_THAN_BEFORE = 3.0
BUSY_CORES = 0.05
BUSY_BYTES_PER_S = 10_000  # Heartbeats and a tracker's statistics stay below this.

_OF_A_COLLECTIVE = lazy_pattern(r"gloo|nccl", re.IGNORECASE)
_TIMED_OUT = lazy_pattern(r"timed out|collective operation timeout", re.IGNORECASE)


def on_tick(attempt: LiveAttempt, tick: Tick, now: Now) -> fx.Output:
    inspector = attempt.inspector
    if attempt.phase is Phase.RUNNING or (attempt.phase is Phase.STARTING and attempt.barrier.waiting):
        attempt.limits = tick
        _notice_progress(attempt, now.steady)
        if inspector.open is None:
            return _ask_late_ranks(attempt, now.steady) or _look_if_due(attempt, now.steady)
    if inspector.open is None:
        return []
    is_last = inspector.open.purpose in ("hang", "failure") or _is_too_late(attempt, now.steady)
    return inspector.force_if_due(now.steady, is_last) + conclude_if_complete(attempt, now)


def conclude_if_complete(attempt: LiveAttempt, now: Now) -> fx.Output:
    inspector = attempt.inspector
    if inspector.open and not attempt.failures:
        _notice_progress(attempt, now.steady)
    if not (inspection := inspector.open) or not inspector.is_complete(now.steady):
        return []
    if inspection.purpose == "failure" and now.steady < attempt.cause_due_at and _cause_may_follow(attempt):
        return []
    inspector.open = None
    if inspection.purpose == "failure":
        attempt.evidence = _gang(attempt)
        attempt.kill_by(now.steady + STOP_GRACE_S)
        return attempt.signal("kill", but=attempt.finished)
    if attempt.is_cut_short or attempt.failures:
        return []
    if inspection.purpose == "hang":
        return fail(attempt, _hang(attempt))
    if inspection.purpose == "late":
        return _tell_of_late_ranks(attempt, now.steady)
    return _judge(attempt, now.steady) if inspection.purpose == "look" else [_warning(attempt)]


def _gang(attempt: LiveAttempt) -> dict[int, Seen]:
    inspector, waiting = attempt.inspector, attempt.whole_barrier.waiting | attempt.barrier.waiting
    awaits = {rank: arrival.name for rank, arrival in waiting.items()}
    failed = {failure.rank for failure in attempt.failures if _is_of_a_collective(attempt, failure)}
    gang = {}
    for rank in range(len(attempt.nodes)):
        stack = inspector.stacks.get(rank)
        if (
            stack
            and stack.awaits_driver
            and any(rank == it for report in attempt.queue for it, _ in report.waiters)
        ):
            awaits.setdefault(rank, "report")  # For another rank's upload.
        gang[rank] = Seen(
            stack, awaits.get(rank, ""), rank in attempt.returned, inspector.is_stopped(rank), rank in failed
        )
    return gang


# A gang that has gone quiet


def _notice_progress(attempt: LiveAttempt, now: float) -> None:
    progress = (attempt.iteration, len(attempt.queue), attempt.barrier.meetings, len(attempt.ready))
    is_ending = attempt.inspector.open is not None and attempt.inspector.open.purpose == "hang"
    if (progress != attempt.quiet.progress or attempt.has_nested_run) and not is_ending:
        _end_pauses(attempt, is_held_up=False, is_idle=False)
        before, attempt.quiet = attempt.quiet.progress, Quiet(progress, now)
        if progress != before:
            attempt.inspector.forget()


def _end_pauses(attempt: LiveAttempt, is_held_up: bool, is_idle: bool) -> None:
    """A pause that has ended by itself is part of the run's pace."""
    quiet = attempt.quiet
    if not is_held_up:
        attempt.longest_hold_up_s = max(attempt.longest_hold_up_s, quiet.held_up_s)
        quiet.held_up_s, quiet.said_held_up = 0.0, False
    if not is_idle:
        attempt.longest_idle_s = max(attempt.longest_idle_s, quiet.idle_s)
        quiet.idle_s, quiet.said_stuck = 0.0, False


def _look_every_s(attempt: LiveAttempt) -> float:
    return min(LOOK_EVERY_S, attempt.limits.late_warning_s / 4, attempt.rules.hang_timeout_s / 4)


def _look_if_due(attempt: LiveAttempt, now: float) -> fx.Output:
    quiet = attempt.quiet
    if attempt.ready_at is None or not attempt.inspector.ranks:
        return []
    if now - (quiet.looked_at or quiet.since) < _look_every_s(attempt):
        return []
    return attempt.inspector.begin("look", attempt.alive - attempt.finished, now)


def _judge(attempt: LiveAttempt, now: float) -> fx.Output:
    quiet, gang, inspector = attempt.quiet, _gang(attempt), attempt.inspector
    quiet.busy = {
        rank: sign
        for rank, seen in gang.items()
        if (sign := _sign_of_work(quiet, rank, seen, inspector.vitals.get(rank)))
    }
    has_moved = "entering collectives" in quiet.busy.values()
    quiet.vitals = dict(inspector.vitals)
    quiet.stacks.update(inspector.stacks)
    quiet.places.update(hash((rank, stack.frames)) for rank, stack in inspector.stacks.items())
    looked_at, quiet.looked_at = quiet.looked_at, now
    if looked_at is None:
        return []
    # Time in which the driver itself was held up, or suspended, says nothing about the ranks.
    seconds = min(now - looked_at, 2 * _look_every_s(attempt) + ANSWER_S)
    is_held_up = not has_moved and any(seen.collective for seen in gang.values())
    _end_pauses(attempt, is_held_up, not quiet.busy)
    quiet.held_up_s += seconds * is_held_up
    quiet.idle_s += seconds * (not quiet.busy)
    ranks = attempt.alive - attempt.finished
    if quiet.idle_s >= attempt.rules.hang_timeout_s:
        return inspector.begin("hang", ranks, now)
    floor_s = attempt.limits.late_warning_s * (1 if attempt.job.attempts[-1].reports else SLOWER_START)
    if not quiet.said_stuck and quiet.idle_s >= max(floor_s, LONGER_THAN_BEFORE * attempt.longest_idle_s):
        quiet.said_stuck = quiet.said_held_up = True
        return inspector.begin("warn", ranks, now)
    is_long = quiet.held_up_s >= max(floor_s, LONGER_THAN_BEFORE * attempt.longest_hold_up_s)
    if is_long and quiet.busy and not quiet.said_held_up and explain(gang).kind != "unknown":
        quiet.said_held_up = True
        return inspector.begin("warn", ranks, now)
    return []


def _sign_of_work(quiet: Quiet, rank: int, seen: Seen, vitals: Vitals | None) -> str:
    """What the rank has done since the last look, if anything."""
    stack, stack_before, before = seen.stack, quiet.stacks.get(rank), quiet.vitals.get(rank)
    if stack and stack_before and stack.groups and _counts(stack) != _counts(stack_before):
        return "entering collectives"
    if seen.awaits or seen.has_ended:
        return ""
    if stack and stack.awaits_driver:
        return "waiting for a validation, or for the driver"
    if vitals and before and (seconds := vitals.at - before.at) > 0:
        received = (
            (stack.received_bytes or 0) - (stack_before.received_bytes or 0) if stack and stack_before else 0
        )
        if received > BUSY_BYTES_PER_S * seconds:
            return "receiving data"
        # One that holds the GIL can't say, so its last answer stands.
        is_waiting = seen.collective or (stack is None and Seen(stack_before).collective)
        if not is_waiting and vitals.cpu_s - before.cpu_s > BUSY_CORES * seconds:
            return "computing"
        if not is_waiting and vitals.io_bytes - before.io_bytes > BUSY_BYTES_PER_S * seconds:
            return "reading or writing"
    if stack and stack_before and len({stack.printed, stack_before.printed} - {None}) == 2:
        return "printing"
    return "reaching new lines" if stack and hash((rank, stack.frames)) not in quiet.places else ""


def _counts(stack: Stack) -> list[tuple[str, int, int, int]]:
    return [
        (it.name, it.entered, it.transfers, sum(call.is_done for call in it.calls))
        for it in stack.groups or ()
    ]


def _warning(attempt: LiveAttempt) -> m.Note:
    quiet, gang = attempt.quiet, _gang(attempt)
    found = explain(gang)
    stacks = stacks_of(gang, found.ranks)
    if quiet.busy:
        doing = ", ".join(
            f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} {sign}"
            for sign in dict.fromkeys(quiet.busy.values())
            if (ranks := [rank for rank in quiet.busy if quiet.busy[rank] == sign])
        )
        kind, seconds = "held-up", quiet.held_up_s
        text = f"Training has been held up for {format_duration(seconds)}, though {doing}."
    else:
        kind, seconds = "hang", quiet.idle_s
        text = f"Training is stuck: no rank has done any work for {format_duration(seconds)}."
    facts = {"hang": found.facts(), "seconds": seconds, "stacks": stacks}
    facts |= (
        {"hang_timeout_s": attempt.rules.hang_timeout_s} if attempt.rules.hang_timeout_s < math.inf else {}
    )
    return m.Note("warning", Reason(kind, f"{text} {found.text}\n{describe_stacks(stacks)}".rstrip(), facts))


def _hang(attempt: LiveAttempt) -> Failure:
    gang, limit_s = _gang(attempt), attempt.rules.hang_timeout_s
    found = explain(gang)
    message = f"No rank did any work for hang_timeout_s={limit_s:g}. {found.text}"
    failure = _failure_of(found, gang, message)
    return replace(failure, cause="timeout", facts={**failure.facts, "hang_timeout_s": limit_s})


def _failure_of(found: Explanation, gang: dict[int, Seen], message: str) -> Failure:
    stacks = stacks_of(gang, found.ranks)
    facts = {"hang": found.facts(), "stacks": stacks}
    return Failure("worker", message, min(found.ranks, default=0), hint=describe_stacks(stacks), facts=facts)


# Ranks that are late for a report


def _ask_late_ranks(attempt: LiveAttempt, now: float) -> fx.Output:
    """Ever more rarely."""
    if (since := attempt.barrier.since()) is None:
        return []
    if attempt.late is None or attempt.late.since != since:
        attempt.late = LateRanks(since, min(attempt.limits.late_timeout_s, attempt.limits.late_warning_s))
    if now - since < attempt.late.warn_after_s:
        return []
    return attempt.inspector.begin("late", attempt.alive - attempt.finished, now)


def _is_too_late(attempt: LiveAttempt, now: float) -> bool:
    since = attempt.barrier.since()
    return since is not None and now - since >= attempt.limits.late_timeout_s


def _tell_of_late_ranks(attempt: LiveAttempt, now: float) -> fx.Output:
    barrier, late, timeout_s = attempt.barrier, attempt.late, attempt.limits.late_timeout_s
    if late is None or late.since != barrier.since():
        return []  # They came.
    waited, ranks, gang = now - late.since, barrier.late(), _gang(attempt)
    late.warn_after_s = min(timeout_s, waited * 2)
    text = f"After {format_duration(waited)}, {barrier.describe_waiting()} for {name_ranks(ranks)}."
    stacks = stacks_of({rank: gang[rank] for rank in ranks}, ranks)
    where = f"{whereabouts(gang, ranks)}\n{describe_stacks(stacks)}".rstrip()
    facts = {"late": ranks, "waited_s": waited, "stacks": stacks}
    if waited < timeout_s:
        return [m.Note("warning", Reason("late-rank", f"{text}\n{where}", facts))]
    text += f" That is past RAY_TRAIN_COLLECTIVE_TIMEOUT_S={timeout_s:g}."
    return fail(attempt, Failure("timeout", text, ranks[0], hint=where, facts=facts))


# A gang that has failed


def inspect_survivors(attempt: LiveAttempt, now: Now) -> fx.Output:
    """At each failure. The ranks that are left are killed once they have shown where they are."""
    output: fx.Output = []
    if len(attempt.failures) == 1:
        _notice_progress(attempt, now.steady)
        attempt.cause_due_at = now.steady + ANSWER_S
        attempt.kill_by(now.steady + ANSWER_S + FORCED_ANSWER_S + STOP_GRACE_S)
        output = attempt.inspector.begin("failure", attempt.alive - attempt.finished, now.steady)
    return output + conclude_if_complete(attempt, now)


def _cause_may_follow(attempt: LiveAttempt) -> bool:
    """A rank that times out closes its connections, and another's error at that may reach us first."""
    return bool(attempt.alive - attempt.finished) and all(
        it.error_types and _is_of_a_collective(attempt, it) and not _TIMED_OUT.search(it.message)
        for it in attempt.failures
    )


def _is_of_a_collective(attempt: LiveAttempt, failure: Failure) -> bool:
    if failure.error_types:
        return bool(_OF_A_COLLECTIVE.search(" ".join([failure.error_text, failure.error_types[0]])))
    said_so = failure.exit_code == -signal.SIGABRT and _OF_A_COLLECTIVE.search(failure.hint)
    return bool(said_so) or _aborted_in_one(attempt, failure)


def _aborted_in_one(attempt: LiveAttempt, failure: Failure) -> bool:
    """NCCL's watchdog aborts the process at a timeout. The last look shows where it had been waiting."""
    stack = attempt.inspector.stacks.get(failure.rank)
    return (
        failure.exit_code == -signal.SIGABRT and attempt.quiet.held_up_s > 0 and bool(Seen(stack).collective)
    )


def blame(attempt: LiveAttempt) -> tuple[Failure, tuple[Failure, ...]]:
    """The failure to show, and the rest. A rank that gave up waiting for another is not the cause."""
    (first, later), gang = retries.root_cause(attempt.failures), attempt.evidence
    if not gang:
        return first, later
    if gang[first.rank].failed_in_collective:
        found = explain(gang)
        texts = (
            f"{it.error_text} {it.hint}" for it in attempt.failures if gang[it.rank].failed_in_collective
        )
        gave_up = any(map(_TIMED_OUT.search, texts)) or _aborted_in_one(attempt, first)
        failed = {failure.rank for failure in attempt.failures if not gang[failure.rank].is_stopped}
        if found.kind == "mismatch" or (
            found.kind == "absent" and gave_up and not failed.issuperset(found.ranks)
        ):
            failure = _failure_of(found, gang, found.text)
            hint = f"{failure.hint}\nRank {first.rank} then failed: {first.message}"
            return replace(failure, hint=hint), (first, *later)
    others = {rank: seen for rank, seen in gang.items() if rank != first.rank and seen.stack}
    if not others:
        return first, later
    facts = {**first.facts, "stacks": stacks_of(others), "other_ranks": whereabouts(others, others)}
    return replace(first, facts=facts), later

"""Runs calls in host processes, so that one which hangs, crashes or leaks costs at most its own episode."""

from __future__ import annotations

import contextlib
import selectors
import signal
import time
from collections import deque
from collections.abc import Mapping, Sequence

import cloudpickle
import psutil

from trialhead._model.units import format_amount
from trialhead._os import process_trees
from trialhead.rl._envs.host import Answer, Call
from trialhead.rl._envs.nursery import Nursery
from trialhead.rl._envs.task import Task
from trialhead.rl.config import Sandbox

_LIVE_ENVIRONMENTS = 64
_INSPECT_EVERY_S = 0.2


class _Seat:
    """One host, and the calls that it has yet to answer."""

    def __init__(self, nursery: Nursery) -> None:
        self.pid, self.connection = nursery.spawn()
        self.calls: deque[tuple[int, Call]] = deque()
        self.deadline = 0.0


class Pool:
    """Calls that are given the same seat number run in order, in one process."""

    def __init__(self, task: Task, limits: Sandbox) -> None:
        self.size = limits.processes or (1 if task.reward else _LIVE_ENVIRONMENTS)
        self._limits, self._nursery = limits, Nursery(task)
        self._seats: dict[int, _Seat] = {}
        self._busy = selectors.PollSelector()
        self._answers: dict[int, Answer] = {}
        self._lost: dict[int, str] = {}  # Why a seat's process went between two calls.
        self._inspect_at = 0.0

    def run(self, calls: Sequence[tuple[int, Call]]) -> list[Answer]:
        by_seat: dict[int, list[tuple[int, Call]]] = {}
        self._answers = {}
        for index, (number, call) in enumerate(calls):
            lost = self._lost.pop(number, None)
            if lost and call.method in ("step", "end"):
                self._answers[index] = Answer(failure=lost)
            else:
                by_seat.setdefault(number, []).append((index, call))
        for number, queued in by_seat.items():
            self._send(number, queued)
        while self._busy.get_map():
            for key, _ in self._busy.select(_INSPECT_EVERY_S):
                self._receive(key.data)
            if time.monotonic() >= self._inspect_at:
                self._inspect()
                self._inspect_at = time.monotonic() + _INSPECT_EVERY_S
        return [self._answers[index] for index in range(len(calls))]

    def close(self) -> None:
        self._nursery.close()

    def _send(self, number: int, calls: Sequence[tuple[int, Call]]) -> None:
        """All at once, since a round trip for each would cost more than most rewards do."""
        seat = self._seats.get(number)
        if seat and calls[0][1].method in ("score", "begin") and not _is_alive(seat.pid):
            self._replace(number)
        if number not in self._seats:
            self._seats[number] = _Seat(self._nursery)
        seat = self._seats[number]
        message = cloudpickle.dumps([call for _, call in calls])  # Rows may hold the script's own objects.
        seat.calls.extend(calls)
        self._busy.register(seat.connection, selectors.EVENT_READ, number)
        with contextlib.suppress(ConnectionError):  # Its death is found when its answer is read.
            seat.connection.send_bytes(message)
        seat.deadline = time.monotonic() + self._limits.timeout_s

    def _receive(self, number: int) -> None:
        seat = self._seats[number]
        try:
            answer: Answer = seat.connection.recv()
        except (EOFError, OSError):
            self._replace(number, "crashed")
            return
        self._answers[seat.calls.popleft()[0]] = answer
        seat.deadline = time.monotonic() + self._limits.timeout_s
        if not seat.calls:
            self._busy.unregister(seat.connection)
        if answer.leak:
            self._replace(number)

    def _inspect(self) -> None:
        for number, seat in list(self._seats.items()):
            if not seat.calls:
                continue
            late, alive = time.monotonic() > seat.deadline, _is_alive(seat.pid)
            if seat.connection.poll():
                continue
            if not alive:  # A child of its own holds the socket open.
                self._replace(number, "crashed")
            elif late:
                self._replace(number, f"gave no answer within Sandbox(timeout_s={self._limits.timeout_s:g})")
        at_birth = _memory(self._nursery.pid)
        self._enforce_memory(
            {
                number: sum(max(0, _memory(pid) - at_birth) for pid in process_trees.tree_of(seat.pid))
                for number, seat in self._seats.items()
            }
        )

    def _enforce_memory(self, added: Mapping[int, int]) -> None:
        if sum(added.values()) > self._limits.max_memory:
            number = max(added, key=added.__getitem__)
            used, limit = (format_amount("memory", n) for n in (added[number], self._limits.max_memory))
            self._replace(
                number, f"held {used}, the most of any, when Sandbox(max_memory) of {limit} ran out"
            )

    def _replace(self, number: int, failure: str | None = None) -> None:
        """A failure is charged to the call under way. The calls behind it go to a new process."""
        seat = self._seats.pop(number)
        code = self._nursery.kill(seat.pid)
        if failure == "crashed":
            failure += f" with exit code {code}" if code >= 0 else f" ({signal.strsignal(-code)})"
        if seat.calls:
            self._busy.unregister(seat.connection)
            if failure:
                self._answers[seat.calls.popleft()[0]] = Answer(failure=failure)
        elif failure:
            self._lost[number] = failure
        seat.connection.close()
        if seat.calls:
            self._send(number, seat.calls)


def _is_alive(pid: int) -> bool:
    """A dead host stays a zombie until the nursery is asked to kill it, so its id is never reused."""
    return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def _memory(pid: int) -> int:
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return info.rss - int(getattr(info, "shared", 0))

"""Runs calls in other processes, so that one which hangs, crashes or leaks costs at most its own episode."""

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
from trialhead.rl._envs.fork_server import ForkServer
from trialhead.rl._envs.server import Answer, Call
from trialhead.rl._envs.task import Task
from trialhead.rl.config import Sandbox

_LIVE_ENVIRONMENTS = 64
_INSPECT_EVERY_S = 0.2


class _Process:
    """One process, and the calls that it has yet to answer."""

    def __init__(self, fork_server: ForkServer) -> None:
        self.pid, self.connection = fork_server.spawn()
        self.calls: deque[tuple[int, Call]] = deque()
        self.deadline = 0.0


class SandboxPool:
    """Calls that are given the same slot number run in order, in one process."""

    def __init__(self, task: Task, limits: Sandbox) -> None:
        self.size = limits.processes or (1 if task.reward else _LIVE_ENVIRONMENTS)
        self._limits, self._fork_server = limits, ForkServer(task)
        self._processes: dict[int, _Process] = {}
        self._busy = selectors.PollSelector()
        self._answers: dict[int, Answer] = {}
        self._lost: dict[int, str] = {}  # Why a slot's process went between two calls.
        self._inspect_at = 0.0

    def run(self, calls: Sequence[tuple[int, Call]]) -> list[Answer]:
        by_slot: dict[int, list[tuple[int, Call]]] = {}
        self._answers = {}
        for index, (number, call) in enumerate(calls):
            lost = self._lost.pop(number, None)
            if lost and call.method in ("step", "end"):
                self._answers[index] = Answer(failure=lost)
            else:
                by_slot.setdefault(number, []).append((index, call))
        for number, queued in by_slot.items():
            self._send(number, queued)
        while self._busy.get_map():
            for key, _ in self._busy.select(_INSPECT_EVERY_S):
                self._receive(key.data)
            if time.monotonic() >= self._inspect_at:
                self._inspect()
                self._inspect_at = time.monotonic() + _INSPECT_EVERY_S
        return [self._answers[index] for index in range(len(calls))]

    def close(self) -> None:
        self._fork_server.close()

    def _send(self, number: int, calls: Sequence[tuple[int, Call]]) -> None:
        """All at once, since a round trip for each would cost more than most rewards do."""
        process = self._processes.get(number)
        if process and calls[0][1].method in ("score", "begin") and not _is_alive(process.pid):
            self._replace(number)
        if number not in self._processes:
            self._processes[number] = _Process(self._fork_server)
        process = self._processes[number]
        message = cloudpickle.dumps([call for _, call in calls])  # Rows may hold the script's own objects.
        process.calls.extend(calls)
        self._busy.register(process.connection, selectors.EVENT_READ, number)
        with contextlib.suppress(ConnectionError):  # Its death is found when its answer is read.
            process.connection.send_bytes(message)
        process.deadline = time.monotonic() + self._limits.timeout_s

    def _receive(self, number: int) -> None:
        process = self._processes[number]
        try:
            answer: Answer = process.connection.recv()
        except (EOFError, OSError):
            self._replace(number, "crashed")
            return
        self._answers[process.calls.popleft()[0]] = answer
        process.deadline = time.monotonic() + self._limits.timeout_s
        if not process.calls:
            self._busy.unregister(process.connection)
        if answer.leak:
            self._replace(number)

    def _inspect(self) -> None:
        for number, process in list(self._processes.items()):
            if not process.calls:
                continue
            late, alive = time.monotonic() > process.deadline, _is_alive(process.pid)
            if process.connection.poll():
                continue
            if not alive:  # A child of its own holds the socket open.
                self._replace(number, "crashed")
            elif late:
                self._replace(number, f"gave no answer within Sandbox(timeout_s={self._limits.timeout_s:g})")
        at_birth = _memory(self._fork_server.pid)
        self._enforce_memory(
            {
                number: sum(max(0, _memory(pid) - at_birth) for pid in process_trees.tree_of(process.pid))
                for number, process in self._processes.items()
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
        process = self._processes.pop(number)
        code = self._fork_server.kill(process.pid)
        if failure == "crashed":
            failure += f" with exit code {code}" if code >= 0 else f" ({signal.strsignal(-code)})"
        if process.calls:
            self._busy.unregister(process.connection)
            if failure:
                self._answers[process.calls.popleft()[0]] = Answer(failure=failure)
        elif failure:
            self._lost[number] = failure
        process.connection.close()
        if process.calls:
            self._send(number, process.calls)


def _is_alive(pid: int) -> bool:
    """A dead process stays a zombie until the fork server is asked to kill it, so its id is never reused."""
    return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def _memory(pid: int) -> int:
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return info.rss - int(getattr(info, "shared", 0))

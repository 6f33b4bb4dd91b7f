"""Runs calls in sandbox processes, so that one which hangs, crashes or leaks costs at most its episode."""

from __future__ import annotations

import contextlib
import itertools
import math
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import cloudpickle
import psutil

from trialhead._model.units import format_amount
from trialhead._os import process_trees
from trialhead.rl._envs.fork_server import ForkServer
from trialhead.rl._envs.server import Answer, Call, too_slow
from trialhead.rl._envs.task import Task
from trialhead.rl.config import Sandbox

_LIVE_EPISODES = 64
_INSPECT_EVERY_S = 0.2


class _Request(NamedTuple):
    call: Call
    on_answer: Callable[[Answer], None]
    owner: Hashable


class _Queue:
    """Calls of one kind that wait for a process, and the processes that serve them."""

    def __init__(self, size: int, in_bulk: bool) -> None:
        self.size, self.in_bulk = size, in_bulk
        self.waiting: deque[_Request] = deque()
        self.idle: list[_Process] = []
        self.started = 0


class _Process:
    def __init__(self, fork_server: ForkServer, queue: _Queue) -> None:
        self.pid, self.connection = fork_server.spawn()
        self.queue = queue
        self.requests: dict[int, _Request] = {}  # Those that it has yet to answer, in the order of its work.
        self.owner: Hashable = None
        self.deadline = 0.0


class SandboxPool:
    """Never blocks but in `poll`, which is also where every `on_answer` is called.

    An environment keeps its process from "begin" until "end" or a failure, so that its crash loses no
    other's state. Its calls name the same `owner`.
    """

    def __init__(self, task: Task, limits: Sandbox) -> None:
        self._limits, self._fork_server = limits, ForkServer(task)
        # A round trip for each would cost more than most rewards do.
        self._rewards = _Queue(limits.processes or 1, in_bulk=True)
        self._actions = _Queue(limits.processes or _LIVE_EPISODES, in_bulk=False)
        self._processes: set[_Process] = set()
        self._owned: dict[Hashable, _Process] = {}
        self._lost: dict[Hashable, str] = {}  # Why an owner's process went between two of its calls.
        self._working = selectors.PollSelector()
        self._answered: deque[tuple[_Request, Answer]] = deque()
        self._numbers = itertools.count()
        self._inspect_at = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether `poll` has an answer to wait for. One that needs a process to come free doesn't count."""
        can_start = any(queue.waiting and self._has_room(queue) for queue in (self._rewards, self._actions))
        return bool(can_start or self._answered or self._working.get_map())

    def submit(self, call: Call, on_answer: Callable[[Answer], None], owner: Hashable = None) -> None:
        request = _Request(call, on_answer, owner)
        if owner in self._lost:
            self._answered.append((request, Answer(failure=self._lost.pop(owner))))
        elif owner in self._owned:
            self._send(self._owned[owner], [request])
        else:
            (self._rewards if call.method == "score" else self._actions).waiting.append(request)

    def poll(self, wait: bool) -> None:
        """With `wait`, returns once there has been an answer, or after a moment."""
        self._dispatch()
        if self._working.get_map():
            for key, _ in self._working.select(_INSPECT_EVERY_S if wait and not self._answered else 0):
                self._receive(key.data)
            if time.monotonic() >= self._inspect_at:
                self._inspect()
                self._inspect_at = time.monotonic() + _INSPECT_EVERY_S
        while self._answered:
            request, answer = self._answered.popleft()
            request.on_answer(answer)
        self._dispatch()

    def close(self) -> None:
        self._fork_server.close()

    def _has_room(self, queue: _Queue) -> bool:
        return bool(queue.idle) or queue.started < queue.size

    def _dispatch(self) -> None:
        for queue in (self._rewards, self._actions):
            share = math.ceil(len(queue.waiting) / queue.size) if queue.in_bulk else 1
            while queue.waiting and self._has_room(queue):
                if not queue.idle:
                    self._processes.add(process := _Process(self._fork_server, queue))
                    queue.started += 1
                elif not _is_alive((process := queue.idle.pop()).pid):
                    self._replace(process)
                    continue
                requests = [queue.waiting.popleft() for _ in range(min(share, len(queue.waiting)))]
                if (owner := requests[0].owner) is not None:
                    process.owner, self._owned[owner] = owner, process
                self._send(process, requests)

    def _send(self, process: _Process, requests: Sequence[_Request]) -> None:
        in_order = sorted(requests, key=lambda request: request.call.concurrent)
        process.requests = {next(self._numbers): request for request in in_order}
        calls = [(number, request.call) for number, request in process.requests.items()]
        message = cloudpickle.dumps((self._limits.timeout_s, calls))  # Rows may hold the script's objects.
        self._working.register(process.connection, selectors.EVENT_READ, process)
        with contextlib.suppress(ConnectionError):  # Its death is found when its answer is read.
            process.connection.send_bytes(message)
        self._set_deadline(process)

    def _set_deadline(self, process: _Process) -> None:
        """The server times concurrent calls itself. This catches one that blocks its loop."""
        is_concurrent = next(iter(process.requests.values())).call.concurrent
        process.deadline = time.monotonic() + self._limits.timeout_s * (2 if is_concurrent else 1)

    def _receive(self, process: _Process) -> None:
        while True:
            try:
                number, answer = process.connection.recv()
            except (EOFError, OSError):
                return self._replace(process, "crashed")
            self._answered.append((request := process.requests.pop(number), answer))
            if not process.requests:
                break
            if answer.leak:
                return self._replace(process)
            self._set_deadline(process)
            if not process.connection.poll():
                return None
        self._working.unregister(process.connection)
        if answer.failure or request.call.method == "end":
            self._owned.pop(process.owner, None)
            process.owner = None
        if answer.leak:
            self._replace(process)
        elif process.owner is None:
            process.queue.idle.append(process)
        return None

    def _inspect(self) -> None:
        for process in [process for process in self._processes if process.requests]:
            late, alive = time.monotonic() > process.deadline, _is_alive(process.pid)
            if process.connection.poll():
                continue
            if not alive:  # A child of its own holds the socket open.
                self._replace(process, "crashed")
            elif late:
                self._replace(process, too_slow(self._limits.timeout_s))
        at_birth = _memory(self._fork_server.pid)
        added = {
            process: sum(max(0, _memory(pid) - at_birth) for pid in process_trees.tree_of(process.pid))
            for process in self._processes
        }
        if sum(added.values()) > self._limits.max_memory:
            largest = max(added, key=added.__getitem__)
            used, limit = (format_amount("memory", n) for n in (added[largest], self._limits.max_memory))
            self._replace(
                largest, f"held {used}, the most of any, when Sandbox(max_memory) of {limit} ran out"
            )

    def _replace(self, process: _Process, failure: str | None = None) -> None:
        """A failure is charged to the call under way. The calls behind it go to another process."""
        queue, requests = process.queue, deque(process.requests.values())
        self._processes.remove(process)
        self._owned.pop(process.owner, None)
        queue.started -= 1
        if process in queue.idle:
            queue.idle.remove(process)
        code = self._fork_server.kill(process.pid)
        if failure == "crashed":
            failure += f" with exit code {code}" if code >= 0 else f" ({signal.strsignal(-code)})"
        if requests:
            self._working.unregister(process.connection)
        process.connection.close()
        if failure and len(requests) > 1 and requests[0].call.concurrent:
            # Any of them may be at fault. One at a time, they will show which.
            requests = deque(it._replace(call=it.call._replace(concurrent=False)) for it in requests)
        elif failure and requests:
            self._answered.append((requests.popleft(), Answer(failure=failure)))
        elif failure and process.owner is not None:
            self._lost[process.owner] = failure
        queue.waiting.extendleft(reversed(requests))


def _is_alive(pid: int) -> bool:
    """A dead process stays a zombie until the fork server is asked to kill it, so its id is never reused."""
    return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def _memory(pid: int) -> int:
    try:
        info = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return info.rss - int(getattr(info, "shared", 0))

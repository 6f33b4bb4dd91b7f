"""A loop that sleeps on file descriptors and timers.

Not asyncio: a notebook already runs one of those, and importing it would add a tenth to start-up.
"""

from __future__ import annotations

import contextlib
import heapq
import io
import itertools
import os
import select
import time
from collections import deque
from collections.abc import Callable, Iterator

Callback = Callable[[], object]

# These two differ only in their unit of time, and `selectors` would add its cost to every report.
_Poller, _UNITS_PER_S = (select.epoll, 1) if hasattr(select, "epoll") else (select.poll, 1000)


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Reactor:
    def __init__(self) -> None:
        self._poller = _Poller()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._stopped_s = 0.0
        self._order = itertools.count()
        self._soon: deque[Callback] = deque()
        # File objects, so that a late wake-up from a thread can't write to a number that was reused.
        readable, writable = os.pipe()
        self._wakes, self._waker = io.FileIO(readable, "r"), io.FileIO(writable, "w")
        os.set_blocking(self._waker.fileno(), False)
        self.watch(self._wakes.fileno(), lambda: self._wakes.read(4096))

    def now(self) -> float:
        return time.monotonic() - self._stopped_s

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """While a person holds up the loop, no one's time runs out."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._stopped_s += time.monotonic() - began

    def watch(self, fd: int, on_readable: Callback) -> None:
        self._readers[fd] = on_readable
        self._poller.register(fd, select.POLLIN)

    def watch_writes(self, fd: int, on_writable: Callback | None) -> None:
        """For a descriptor that is already watched."""
        if on_writable:
            self._writers[fd] = on_writable
        else:
            self._writers.pop(fd, None)
        self._poller.modify(fd, select.POLLIN | (select.POLLOUT if on_writable else 0))

    def unwatch(self, fd: int) -> None:
        self._writers.pop(fd, None)
        if self._readers.pop(fd, None):
            self._poller.unregister(fd)

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (self.now() + seconds, next(self._order), timer))
        return timer

    def call_soon(self, callback: Callback) -> None:
        """Safe from other threads and from signal handlers."""
        self._soon.append(callback)
        with contextlib.suppress(OSError, ValueError):
            self._waker.write(b".")

    def run_once(self) -> None:
        """Sleeps until something is due, and runs it."""
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heapq.heappop(timers)
        self._wait(0 if self._soon else max(0, timers[0][0] - self.now()) if timers else None)
        for _ in range(len(self._soon)):
            self._soon.popleft()()
        now = self.now()
        while timers and timers[0][0] <= now:
            if callback := heapq.heappop(timers)[2].callback:
                callback()

    def _wait(self, timeout: float | None) -> None:
        # Looked up first: a callback may close a descriptor, and another may then reuse its number.
        due = []
        for fd, events in self._poller.poll(timeout and timeout * _UNITS_PER_S):
            if events & ~select.POLLOUT and fd in self._readers:  # An error or a hang-up counts as both.
                due.append((fd, self._readers, self._readers[fd]))
            if events & ~select.POLLIN and fd in self._writers:
                due.append((fd, self._writers, self._writers[fd]))
        for fd, table, callback in due:
            if table.get(fd) is callback:
                callback()

    def close(self) -> None:
        if hasattr(self._poller, "close"):
            self._poller.close()
        self._waker.close()
        self._wakes.close()

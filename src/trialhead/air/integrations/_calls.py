"""Calls a tracker in order on a thread of its own, so that trials don't wait for its server."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    """One call to a tracker. Its function returns False if it had nothing to send to the server."""

    function: Callable[[], Any]
    on_error: Callable[[BaseException], None]
    is_upload: bool = False


class BackgroundCalls:
    def __init__(self, name: str) -> None:
        self._calls: deque[Call] = deque()  # The first is being made.
        self._changed = threading.Condition()
        self._answered_at = 0.0
        self._is_closed = False
        # A daemon, so that a server which never answers can't keep the program from ending.
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def add(self, call: Call) -> None:
        with self._changed:
            self._calls.append(call)
            self._changed.notify_all()

    def finish(self, timeout: float, patience: float) -> int:
        """Waits for the calls, and returns how many it gave up on.

        Unless an upload is going on, it gives up after `patience` seconds without a call that succeeded.
        """
        with self._changed:
            began = time.monotonic()
            try:
                while self._calls:
                    quiet_since = math.inf if self._calls[0].is_upload else max(began, self._answered_at)
                    if (left := min(began + timeout, quiet_since + patience) - time.monotonic()) <= 0:
                        break
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                return len(self._calls)
            finally:
                self._is_closed = True
                self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._is_closed)
                if self._is_closed:
                    return
                call = self._calls[0]
            try:
                if call.function() is not False:
                    self._answered_at = time.monotonic()
            except BaseException as error:
                call.on_error(error)
            with self._changed:
                self._calls.popleft()
                self._changed.notify_all()

"""A thread for work that must not hold up the loop. It works in order, and answers on the loop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from trialhead._os.reactor import Reactor

_T = TypeVar("_T")


class Background:
    def __init__(self, reactor: Reactor, name: str) -> None:
        self._reactor, self._name = reactor, name
        self._queue: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object] | None] | None] | None = (
            None
        )
        self.outstanding = 0

    def submit(self, work: Callable[[], _T], then: Callable[[_T], object] | None = None) -> None:
        """What `work` raises is raised from the loop."""
        if self._queue is None:
            self._queue = SimpleQueue()
            threading.Thread(target=self._serve, args=(self._queue,), name=self._name, daemon=True).start()
        self.outstanding += 1
        self._queue.put((work, then))

    def close(self) -> None:
        if self._queue is not None:
            self._queue.put(None)

    def _serve(self, queue: SimpleQueue[Any]) -> None:
        while (item := queue.get()) is not None:
            work, then = item
            try:
                self._reactor.call_soon(partial(self._deliver, then, work(), None))
            except BaseException as error:
                self._reactor.call_soon(partial(self._deliver, None, None, error))

    def _deliver(self, then: Callable[[Any], object] | None, value: Any, error: BaseException | None) -> None:
        self.outstanding -= 1
        if error is not None:
            raise error
        if then is not None:
            then(value)

"""Signals to the driver. The first asks the loop to stop in order, and a Ctrl-C after it doesn't wait."""

from __future__ import annotations

import math
import os
import select
import signal
import threading
from collections.abc import Callable
from typing import Any

from trialhead._engines.protocol import Ending
from trialhead._model.specs import Reason
from trialhead._os.reactor import Reactor
from trialhead._os.variables import flag_from_env
from trialhead._worker import sigterm


class DriverSignals:
    def __init__(self, reactor: Reactor, enabled: bool) -> None:
        self._reactor = reactor
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._previous: dict[signal.Signals, Any] = {}
        self._pid = os.getpid()
        self._received: signal.Signals | None = None
        self.on_signal: Callable[[], None] = lambda: None  # For one that a batch system may have sent.
        self._is_unexplained = False
        self.ending: Ending | None = None
        self.ends_at = math.inf  # By the reactor's clock.
        self._exits = True

    @property
    def received(self) -> signal.Signals | None:
        """A driver inside a trial goes by the trial's notice."""
        return signal.SIGTERM if sigterm.has_come() else self._received

    @property
    def shutting_down(self) -> bool:
        """Whoever sent the signal wants the program to end, not only the run."""
        return self.received in (signal.SIGTERM, signal.SIGHUP)

    @property
    def reason(self) -> Reason:
        if self.ending:
            return self.ending.reason
        assert self.received
        return Reason("signal", f"the driver got {self.received.name}", {"signal": self.received.name})

    def explain(self) -> None:
        if self._is_unexplained:
            self._is_unexplained = False
            self.on_signal()

    def end_for(self, ending: Ending, exits: bool) -> None:
        """Shuts down as for SIGTERM. A later ending can only bring the time forward."""
        if (ends_at := self._reactor.now() + ending.grace_s) < self.ends_at - 1:
            self.ending, self.ends_at = ending, ends_at
        if not self.shutting_down:
            self._received, self._exits = signal.SIGTERM, exits

    def __enter__(self) -> DriverSignals:
        handled = [signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Not under nohup, nor the program's own.
            handled.append(signal.SIGHUP)
        if not flag_from_env("TUNE_DISABLE_SIGINT_HANDLER"):
            handled += [signal.SIGINT, signal.SIGUSR1]
        for signum in handled if self._enabled else ():
            if (previous := signal.getsignal(signum)) is not None:
                self._previous[signum] = previous
                signal.signal(signum, self._on_signal)
        return self

    def __exit__(self, *exception: object) -> None:
        for signum, handler in self._previous.items():
            signal.signal(signum, handler)

    def exit_if_shutting_down(self) -> None:
        if self.shutting_down and self._exits and (signum := self.received):
            if callable(previous := self._previous.get(signum)):
                previous(signum, None)
            raise SystemExit(128 + signum)

    def _on_signal(self, signum: int, frame: object) -> None:
        if os.getpid() != self._pid:  # A fork made by a callback.
            self.__exit__()
            os.kill(os.getpid(), signum)
        elif self.received is not None and signum == signal.SIGINT:
            raise KeyboardInterrupt
        else:
            self._is_unexplained |= signum in (signal.SIGTERM, signal.SIGUSR1)
            if not self.shutting_down:
                self._received = signal.Signals(signum)
                discard_unread_output()
            self._reactor.call_soon(lambda: None)


def discard_unread_output() -> None:
    """Once the terminal or the pipe's reader is gone, a `print` in a callback would raise."""
    poller = select.poll()
    for fd in (1, 2):
        poller.register(fd, 0)
    for fd, events in poller.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), fd)

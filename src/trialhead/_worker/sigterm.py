"""SIGTERM in a trial is a preemption notice: the trial goes on, so that it can store a checkpoint.

No thread watches for it, as one does in a rank, since that would slow the start of every trial.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

from trialhead._model.messages import Preempted
from trialhead._worker.session import Dismissed, Session

# From the driver. A process that has no handler for these ignores them.
PASS_ON = signal.SIGWINCH  # "Take this as SIGTERM, unless you have had one."
UNWIND = signal.SIGURG  # "The SIGTERM that comes with this is mine, and means now."

_watch: _Watch | None = None


@contextlib.contextmanager
def as_notice(session: Session) -> Iterator[None]:
    """A trial that a handler of its own ends early has not finished, whatever its exit status."""
    global _watch
    watch = _watch = _watch or _Watch()
    watch.session, watch.came, watch.teller = session, False, None
    try:
        yield
        cut_short = not watch.has_the_handler() and watch.has_come()
    except SystemExit as stop:
        cut_short = not isinstance(stop, Dismissed) and watch.has_come()
        if not cut_short:
            raise
    finally:
        watch.session = None
        if watch.teller and watch.teller.is_alive():
            watch.teller.join()
    if cut_short:
        raise SystemExit("The trial ended early, after SIGTERM.")


def has_come() -> bool:
    """Whether this process is a trial that has had a notice."""
    return _watch is not None and _watch.came


class _Watch:
    def __init__(self) -> None:
        self.session: Session | None = None
        self.came = self._unwinding = False
        self.teller: threading.Thread | None = None
        self._pid = os.getpid()
        self._terminate: Any = signal.getsignal(signal.SIGTERM)
        self._signums, writable = os.pipe()  # Shows a signal that the user's own handler took.
        for fd in (self._signums, writable):
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        handlers = {PASS_ON: self._on_pass_on, UNWIND: self._on_unwind}
        if getattr(self._terminate, "__module__", "") == "trialhead._worker.main":
            handlers[signal.SIGTERM] = self._on_sigterm
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        keep_from_forks(handlers)
        outlast_hang_ups()

    def has_the_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_sigterm

    def has_come(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self.came |= signal.SIGTERM in os.read(self._signums, 1 << 16)
        return self.came

    def _on_sigterm(self, signum: int, frame: object) -> None:
        if self.session is None or os.getpid() != self._pid:
            self._terminate(signum, frame)
        elif self.teller is None:  # This thread may be in the middle of a message.
            self.teller = threading.Thread(target=self.session.link.tell, args=[Preempted(by_sigterm=True)])
            self.came = True
            self._unwind_if_told(frame)
            self.teller.start()

    def _on_pass_on(self, signum: int, frame: object) -> None:
        if self.session and not self.has_come():
            signal.raise_signal(signal.SIGTERM)

    def _on_unwind(self, signum: int, frame: object) -> None:
        self._unwinding = True
        self._unwind_if_told(frame)

    def _unwind_if_told(self, frame: object) -> None:
        """Python may run the two handlers in either order, or one inside the other."""
        if self._unwinding and self.teller and self.session and not self.session.dismissed:
            self._terminate(signal.SIGTERM, frame)


def outlast_hang_ups() -> None:
    """At a logout, systemd sends every process SIGHUP right after SIGTERM."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: None)


def keep_from_forks(signums: Collection[int], in_child: Callable[[], object] = lambda: None) -> None:
    """A worker that terminates its own child has had no notice."""

    def forget() -> None:
        signal.set_wakeup_fd(-1)
        in_child()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, set(signums) - _shield_data_loader())

    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, signums),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, signums),
        after_in_child=forget,
    )


def _shield_data_loader() -> set[int]:
    """Returns the signals that are to stay blocked in this fork.

    A batch queue signals a DataLoader's processes too. They would die, and the loop would raise before it
    could save. So they heed only their parent's SIGTERM.
    """
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if "torch.utils.data.dataloader" not in modules or not hasattr(signal, "sigwaitinfo"):
        return set()

    def end_when_told(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (parent, os.getpid()):
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_told, args=[os.getppid()], daemon=True).start()
    return {signal.SIGTERM}

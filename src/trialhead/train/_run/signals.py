"""A rank's answers to signals: SIGTERM is a preemption notice, and SIGURG asks where it is.

A thread does the answering, since the main thread may be deep in a collective that never returns.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import traceback

from trialhead._model.messages import Preempted, Stack
from trialhead._worker.failures import PACKAGE_DIR
from trialhead._worker.link import Link
from trialhead._worker.sigterm import keep_from_forks, outlast_hang_ups

_WATCHED = {signal.SIGTERM, signal.SIGURG}


def watch_signals(link: Link) -> threading.Event:
    """Returns an event that is set once a preemption notice has been passed on."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    told = threading.Event()

    def answer() -> None:
        while True:
            signums = os.read(readable, 64)
            if signal.SIGTERM in signums:
                link.tell(Preempted(by_sigterm=True))
                told.set()
            if signal.SIGURG in signums:
                link.tell(Stack(_main_stack()))

    def on_sigterm(signum: int, frame: object) -> None:
        os.write(writable, bytes([signum]))  # In case a library has taken the wake-up descriptor.
        told.wait(1)  # The process may be killed at any moment, and the driver must know why.

    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, on_sigterm)
    signal.signal(signal.SIGURG, lambda signum, frame: None)
    for signum in _WATCHED:
        signal.siginterrupt(signum, False)
    keep_from_forks(_WATCHED, lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    outlast_hang_ups()
    threading.Thread(target=answer, name="trialhead-signals", daemon=True).start()
    return told


def _main_stack() -> str:
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    theirs = [f for f in frames if not f.filename.startswith(PACKAGE_DIR) and f.filename != "<string>"]
    return "".join(traceback.format_list(theirs[-12:]))

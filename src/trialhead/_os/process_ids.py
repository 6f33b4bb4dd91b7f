"""Names a process so that a later one with the same id is not mistaken for it."""

from __future__ import annotations

import os
import sys
import threading
import time


def process_space() -> str:
    """Equal for two processes that see the same process ids: one boot of one host, in one namespace."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename


def birth_of(pid: int) -> str | None:
    """When it started, or None if it has ended. "" for another user's process that can't be inspected."""
    if sys.platform == "linux":
        try:
            with open(f"/proc/{pid}/stat", "rb") as status:
                fields = status.read().rpartition(b")")[2].split()
        except OSError:
            return "" if _exists(pid) else None
        return None if not fields or fields[0] in b"ZX" else fields[19].decode()
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else f"{process.create_time():.0f}"
    except psutil.Error:
        return "" if _exists(pid) else None


class Presence:
    """A thread that does nothing but exist, so that other processes on this host can see it end.

    That takes no write, and so works when storage takes none. Only Linux shows threads: elsewhere, `id` is
    the process's.
    """

    def __init__(self) -> None:
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._ended.wait, name="trialhead-lease", daemon=True)
        self._thread.start()
        self.id = (sys.platform == "linux" and self._thread.native_id) or os.getpid()
        self.birth = birth_of(self.id)

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        for _ in range(1000):  # `join` returns a moment before the kernel has removed the thread.
            if self.id == os.getpid() or not birth_of(self.id):
                return
            time.sleep(0.0002)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True

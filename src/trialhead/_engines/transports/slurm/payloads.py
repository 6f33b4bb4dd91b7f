"""Large frames go by the shared file system, since srun moves a kilobyte at a time."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from trialhead._engines.slurm.records import prune, shared_folder

SHARED_FROM = 1 << 20
LEFTOVER_S = 3600  # Those of a driver that was killed while a node read.


def find_probe() -> str:
    """A file by which a node can tell that it shares our folder. Empty if we can't write there."""
    folder = shared_folder()
    with contextlib.suppress(OSError):
        _payloads().mkdir(0o700, parents=True, exist_ok=True)
        prune(_payloads(), LEFTOVER_S)
        if not (probe := next(folder.glob("shared-*"), None)):
            (probe := folder / f"shared-{os.urandom(8).hex()}").touch()
        return str(probe)
    return ""


def _payloads() -> Path:
    return shared_folder() / "payloads"


class SharedFrame:
    """It may hold secrets, so its file exists only while a node has yet to read it."""

    def __init__(self, data: bytes) -> None:
        self.data, self.path = data, b""
        self._readers, self._lock = 0, threading.Lock()

    def store(self) -> bool:
        """For one more reader. False if the disk refuses, as when a quota is full."""
        with self._lock:
            if not self._readers:
                self.path = os.fsencode(_payloads() / os.urandom(8).hex())  # NFS remembers an old name.
                try:
                    with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                        file.write(self.data)
                except OSError:
                    self._remove()
                    return False
            self._readers += 1
            return True

    def release(self) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._remove()

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            os.remove(self.path)

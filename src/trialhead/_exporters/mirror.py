"""Object stores can't append, so views grow in a local folder that is uploaded now and then."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from trialhead._exporters.files import write_to
from trialhead._storage import Storage, map_in_threads

MIN_UPLOAD_INTERVAL_S = 10.0
_REST_FACTOR = 10  # Uploads of growing files take at most a tenth of the time.
_UPLOADED = 2  # The modification time that marks a file as uploaded, until the next write to it.


class Mirror:
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._root = storage, root
        self._touched: set[str] = set()
        self._sizes_found: dict[str, int] = {}
        self._due = time.monotonic() + MIN_UPLOAD_INTERVAL_S

    def survey(self) -> None:
        """Learns what an earlier driver stored, so that a restore need not upload it all again."""
        self._sizes_found = {entry.path: entry.size for entry in self._storage.list()}

    def fetch(self, path: str) -> None:
        """Before a first append: the upload would otherwise replace what an earlier driver stored."""
        if path in self._sizes_found and not os.path.exists(f"{self._root}/{path}"):
            write_to(f"{self._root}/{path}", self._storage.read(path))

    def touch(self, path: str) -> None:
        """A file, or a folder of them, has changed."""
        self._touched.add(path)

    def is_due(self) -> bool:
        return bool(self._touched) and time.monotonic() >= self._due

    def accept_equal_sizes(self, folder: str) -> None:
        """For a job that had ended: a view that an earlier driver left unfinished has another size."""
        for path, size in self._changed([folder]):
            if self._sizes_found.pop(path, None) == size:
                self._mark(path, _UPLOADED)

    def upload(self, everything: bool = False) -> None:
        began = time.monotonic()
        try:
            changed = dict(self._changed([""] if everything else self._touched))
            errors = map_in_threads(self._put, list(changed), self._storage.transfers)
            for error in filter(None, errors):
                raise error
            self._touched.clear()
        finally:
            now = time.monotonic()
            self._due = now + max(MIN_UPLOAD_INTERVAL_S, _REST_FACTOR * (now - began))

    def _put(self, path: str) -> Exception | None:
        """Returns its error, so that one bad file does not keep the others from being stored."""
        try:
            self._mark(path, _UPLOADED)  # First, so that a write during the upload is noticed.
            self._storage.upload(f"{self._root}/{path}", path)
        except Exception as error:
            with suppress(OSError):
                self._mark(path, time.time())
            return error
        return None

    def _mark(self, path: str, modified: float) -> None:
        """A link is left alone, since it is a file of the user's too."""
        file = f"{self._root}/{path}"
        if not os.path.islink(file) and os.stat(file).st_nlink == 1:
            os.utime(file, (modified, modified))

    def _changed(self, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
        """The files there that are not uploaded, with their sizes."""
        for path in paths:
            top = os.path.join(self._root, path)
            below = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
            for file in [top] if os.path.isfile(top) else below:
                try:
                    status = os.stat(file)
                except FileNotFoundError:  # A callback's temporary file.
                    continue
                if status.st_mtime != _UPLOADED:
                    yield os.path.relpath(file, self._root), status.st_size

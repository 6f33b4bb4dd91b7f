"""Object stores can't append, so views grow in a local folder that is uploaded now and then."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator

from trialhead._exporters.files import write_to
from trialhead._storage import Storage

MIN_UPLOAD_INTERVAL_S = 10.0
_REST_FACTOR = 10  # Uploads of growing files take at most a tenth of the time.


class Mirror:
    def __init__(self, storage: Storage, root: str) -> None:
        self._storage, self._root = storage, root
        self._touched: set[str] = set()
        self._uploaded: dict[str, tuple[int, int]] = {}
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
        for path, stamp in self._changed([folder]):
            if self._sizes_found.get(path) == stamp[0]:
                self._uploaded[path] = stamp

    def upload(self, everything: bool = False) -> None:
        from concurrent.futures import ThreadPoolExecutor

        began = time.monotonic()
        try:
            with ThreadPoolExecutor(self._storage.transfers) as pool:
                changed = dict(self._changed([""] if everything else self._touched))
                uploads = [pool.submit(self._put, path, stamp) for path, stamp in changed.items()]
            for upload in uploads:
                upload.result()
            self._touched.clear()
        finally:
            now = time.monotonic()
            self._due = now + max(MIN_UPLOAD_INTERVAL_S, _REST_FACTOR * (now - began))

    def _put(self, path: str, stamp: tuple[int, int]) -> None:
        self._storage.put(lambda: open(f"{self._root}/{path}", "rb"), path)  # noqa: SIM115
        self._uploaded[path] = stamp

    def _changed(self, paths: Iterable[str]) -> Iterator[tuple[str, tuple[int, int]]]:
        for path in paths:
            top = os.path.join(self._root, path)
            below = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
            for file in [top] if os.path.isfile(top) else below:
                try:
                    status = os.stat(file)
                except FileNotFoundError:  # A callback's temporary file.
                    continue
                relative, stamp = os.path.relpath(file, self._root), (status.st_size, status.st_mtime_ns)
                if self._uploaded.get(relative) != stamp:
                    yield relative, stamp

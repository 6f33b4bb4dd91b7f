"""The two ways in which records reach storage."""

from __future__ import annotations

import os
import threading
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from trialhead._journal.lease import Lease
from trialhead._journal.segments import FORMAT, Framer, Position, segment_path
from trialhead._model import layout
from trialhead._storage import Storage, map_in_threads
from trialhead._storage.local import LocalStorage, sync_descriptor, sync_path

SYNC_THREADS = 8


class Sink(ABC):
    """What is before `position` survives the driver's death, and `synced` records survive power loss too."""

    def __init__(self, storage: Storage, lease: Lease) -> None:
        self._storage, self._lease = storage, lease
        self.position, self.synced = Position(), 0

    def continue_from(self, position: Position) -> None:
        self.position, self.synced = position, position.records

    def _start_segment(self, records: list[bytes]) -> bytes:
        """Raises `FileExistsError` if another driver has written it."""
        number, self._framer = self.position.segment + 1, Framer()
        data = self._framer.header(number, self.position.records, self._lease.number)
        data += self._framer.frame(records)
        self._storage.create(segment_path(number), data)
        return data

    def _advance(self, segments: int, records: int, data: bytes) -> None:
        at = self.position
        checksum = zlib.crc32(data, at.checksum)
        self.position = Position(
            at.segment + segments,
            at.records + records,
            checksum,
            self._framer.crc,
            FORMAT,
            at.follows_secrets,
        )

    @abstractmethod
    def store(self, records: list[bytes]) -> None: ...

    def sync_later(self, paths: list[str]) -> None:  # noqa: B027
        """Has these files survive power loss no later than the next records."""

    def sync(self) -> None:
        self.synced = self.position.records

    def close(self) -> None:  # noqa: B027
        """Frees what it holds open."""


class SegmentSink(Sink):
    """Object stores can't append, so each batch is a segment. A successor's segment blocks our next one."""

    def __init__(self, storage: Storage, lease: Lease, on_segment: Callable[[int, int], None]) -> None:
        super().__init__(storage, lease)
        self._on_segment = on_segment  # Gets its number and size.

    def store(self, records: list[bytes]) -> None:
        data = self._start_segment(records)
        # Without put-if-absent, a successor that came just now may have missed or replaced these. And the
        # number of our first, empty segment may be free only because a successor has merged it away.
        if not (records and self._storage.has_put_if_absent):
            self._lease.check_successor()
        self._advance(1, len(records), data)
        self._on_segment(self.position.segment, len(data))


class AppendSink(Sink):
    """On a disk, each driver appends to one segment of its own."""

    _storage: LocalStorage
    _descriptor: int | None = None
    _name_is_synced = False

    def __init__(self, storage: Storage, lease: Lease) -> None:
        super().__init__(storage, lease)
        self._unsynced: deque[str] = deque()
        self._syncing = threading.Lock()

    def sync_later(self, paths: list[str]) -> None:
        self._unsynced.extend(paths)

    def store(self, records: list[bytes]) -> None:
        self._lease.check_successor()
        is_first = self._descriptor is None
        if self._descriptor is None:
            data = self._start_segment(records)
            file = self._storage.uri_of(segment_path(self.position.segment + 1))
            self._descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
        else:
            data = rest = self._framer.frame(records)
            try:
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            except OSError:
                with self._storage.errors("write", self._path()):
                    raise
        self._lease.check_successor()  # One that came just now may have read the journal without these.
        self._advance(is_first, len(records), data)

    def sync(self) -> None:
        position = self.position  # The loop may store more meanwhile.
        segment, stored = position.segment, position.records
        if self._descriptor is not None and stored > self.synced:
            with self._syncing, self._storage.errors("sync", self._path()):
                if paths := [self._unsynced.popleft() for _ in range(len(self._unsynced))]:
                    with suppress(FileNotFoundError):  # A user may clear them out.
                        files = list(map(self._storage.uri_of, {*paths, layout.OBJECTS}))
                        map_in_threads(sync_path, files, SYNC_THREADS)
                sync_descriptor(self._descriptor)
                if not self._name_is_synced:
                    if segment > 1:  # Its driver may have been killed before it could.
                        sync_path(self._storage.uri_of(segment_path(segment - 1)))
                    sync_path(self._storage.uri_of(layout.JOURNAL))
                    self._name_is_synced = True
            self.synced = max(self.synced, stored)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _path(self) -> str:
        return segment_path(self.position.segment)

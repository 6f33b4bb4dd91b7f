"""The two ways in which records reach storage."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod

from trialhead._journal.lease import Lease
from trialhead._journal.segments import Framer, segment_path
from trialhead._model import layout
from trialhead._storage import Storage
from trialhead._storage.local import LocalStorage, sync_descriptor, sync_path


class Sink(ABC):
    """`stored` records survive the driver's death, and `synced` ones survive power loss too."""

    def __init__(self, storage: Storage, lease: Lease) -> None:
        self._storage, self._lease = storage, lease
        self.segment = self.stored = self.synced = 0

    def continue_from(self, segment: int, records: int) -> None:
        self.segment, self.stored, self.synced = segment, records, records

    def start_segment(self, records: list[bytes]) -> Framer:
        """Raises `FileExistsError` if another driver has written it."""
        framer = Framer()
        header = framer.header(self.segment + 1, self.stored, self._lease.number)
        self._storage.create(segment_path(self.segment + 1), header + framer.frame(records))
        self.segment += 1
        return framer

    @abstractmethod
    def store(self, records: list[bytes]) -> None: ...

    def sync(self) -> None:
        self.synced = self.stored

    def close(self) -> None:  # noqa: B027
        """Frees what it holds open."""


class SegmentSink(Sink):
    """Object stores can't append, so each batch is a segment. A successor's segment blocks our next one."""

    def store(self, records: list[bytes]) -> None:
        self.start_segment(records)
        if not self._storage.has_put_if_absent:  # One that came just now may have missed or replaced these.
            self._lease.check_successor()
        self.stored += len(records)


class AppendSink(Sink):
    """On a disk, each driver appends to one segment of its own."""

    _storage: LocalStorage
    _descriptor: int | None = None
    _name_is_synced = False

    def store(self, records: list[bytes]) -> None:
        self._lease.check_successor()
        if self._descriptor is None:
            self._framer = self.start_segment(records)
            self._descriptor = os.open(self._storage.uri_of(self._path()), os.O_WRONLY | os.O_APPEND)
        else:
            data = self._framer.frame(records)
            try:
                while data:
                    data = data[os.write(self._descriptor, data) :]
            except OSError:
                with self._storage.errors("write", self._path()):
                    raise
        self._lease.check_successor()  # One that came just now may have read the journal without these.
        self.stored += len(records)

    def sync(self) -> None:
        stored = self.stored
        if self._descriptor is not None and stored > self.synced:
            with self._storage.errors("sync", self._path()):
                sync_descriptor(self._descriptor)
                if not self._name_is_synced:
                    if self.segment > 1:  # Its driver may have been killed before it could.
                        sync_path(self._storage.uri_of(segment_path(self.segment - 1)))
                    sync_path(self._storage.uri_of(layout.JOURNAL))
                    self._name_is_synced = True
            self.synced = max(self.synced, stored)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    def _path(self) -> str:
        return segment_path(self.segment)

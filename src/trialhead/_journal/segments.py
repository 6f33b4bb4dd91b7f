"""The journal's files: numbered segments of checksummed lines, each with a header as its first line.

A line is `CRC SPACE JSON NEWLINE`. Each CRC-32 continues from the line before, so a line that was removed,
repeated or moved is noticed like one that was changed. A merged file holds the lines of several segments
as they were, compressed.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from trialhead._model import layout
from trialhead._model.lazy import lazy_pattern
from trialhead._model.version import VERSION
from trialhead._storage import Storage

FORMAT = 2
MAX_RECORD_BYTES = 128 << 20
MAX_LINE_BYTES = MAX_RECORD_BYTES + 10
_NAME = lazy_pattern(re.escape(layout.JOURNAL) + r"/(\d{8})(?:\.log|-(\d{8})\.log\.gz)")


class Header(msgspec.Struct, frozen=True):
    format: int
    version: str = "?"
    segment: int = 0
    after: int = 0  # How many records the earlier segments hold. Any beyond that are a stale driver's.
    lease: int = 0  # Of the driver that wrote it.


class Position(msgspec.Struct, frozen=True, gc=False):
    """A point between two lines of a journal. Merging segments does not change it."""

    segment: int = 0
    records: int = 0
    checksum: int = 0  # The CRC-32 of every line before it.
    line_crc: int = 0  # What the next line's CRC continues from.
    format: int = FORMAT  # Of its segment.
    follows_secrets: bool = False  # Format 1 stored some, and a reader must see them to hide them.


class Span(NamedTuple):
    """The segments that one file holds."""

    first: int
    last: int

    @property
    def is_merged(self) -> bool:
        return self.first < self.last

    @property
    def width(self) -> int:
        return self.last - self.first + 1

    @property
    def path(self) -> str:
        if self.is_merged:
            return f"{layout.JOURNAL}/{self.first:08d}-{self.last:08d}.log.gz"
        return segment_path(self.first)

    def holds(self, other: Span) -> bool:
        return self.first <= other.first and other.last <= self.last


def segment_path(number: int) -> str:
    return f"{layout.JOURNAL}/{number:08d}.log"


def list_files(storage: Storage) -> dict[Span, int]:
    """The journal's files, with their sizes."""
    matches = ((_NAME.fullmatch(entry.path), entry.size) for entry in storage.list(layout.JOURNAL))
    return {Span(int(match[1]), int(match[2] or match[1])): size for match, size in matches if match}


def widest(spans: Iterable[Span]) -> list[Span]:
    """The files to read, in order: those that no merged one holds."""
    chosen: list[Span] = []
    for span in sorted(spans, key=lambda it: (it.first, -it.last)):
        if not chosen or span.last > chosen[-1].last:
            chosen.append(span)
    return chosen


class Framer:
    """Makes or checks the lines of one segment, in order."""

    def __init__(self, crc: int = 0) -> None:
        self.crc = crc

    def header(self, segment: int, after: int, lease: int) -> bytes:
        return self.frame([msgspec.json.encode(Header(FORMAT, VERSION, segment, after, lease))])

    def frame(self, records: list[bytes]) -> bytes:
        lines = []
        for record in records:
            self.crc = zlib.crc32(record, self.crc)
            lines.append(b"%08x %b\n" % (self.crc, record))
        return b"".join(lines)

    def unframe(self, line: bytes) -> bytes | None:
        """The record, or None unless this is the whole next line."""
        record = line[9:-1]
        crc = zlib.crc32(record, self.crc)
        if not record or line[:9] != b"%08x " % crc or line[-1:] != b"\n":
            return None
        self.crc = crc
        return record

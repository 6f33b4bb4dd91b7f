"""The journal's files: numbered segments of checksummed lines, each with a header as its first line.

A line is `CRC SPACE JSON NEWLINE`. Each CRC-32 continues from the line before, so a line that was removed,
repeated or moved is noticed like one that was changed.
"""

from __future__ import annotations

import re
import zlib

import msgspec

from trialhead._model import layout
from trialhead._model.version import VERSION
from trialhead._storage import Storage

FORMAT = 2
MAX_RECORD_BYTES = 128 << 20
MAX_LINE_BYTES = MAX_RECORD_BYTES + 10
_NAME = re.compile(re.escape(layout.JOURNAL) + r"/(\d{8})\.log")


class Header(msgspec.Struct, frozen=True):
    format: int
    version: str = "?"
    segment: int = 0
    after: int = 0  # How many records the earlier segments hold. Any beyond that are a stale driver's.
    lease: int = 0  # Of the driver that wrote it.


def segment_path(number: int) -> str:
    return f"{layout.JOURNAL}/{number:08d}.log"


def list_segments(storage: Storage) -> dict[int, int]:
    """Their sizes, by number."""
    matches = ((_NAME.fullmatch(entry.path), entry.size) for entry in storage.list(layout.JOURNAL))
    return {int(match[1]): size for match, size in matches if match}


class Framer:
    """Makes or checks the lines of one segment, in order."""

    def __init__(self) -> None:
        self._crc = 0

    def header(self, segment: int, after: int, lease: int) -> bytes:
        return self.frame([msgspec.json.encode(Header(FORMAT, VERSION, segment, after, lease))])

    def frame(self, records: list[bytes]) -> bytes:
        lines = []
        for record in records:
            self._crc = zlib.crc32(record, self._crc)
            lines.append(b"%08x %b\n" % (self._crc, record))
        return b"".join(lines)

    def unframe(self, line: bytes) -> bytes | None:
        """The record, or None unless this is the whole next line."""
        record = line[9:-1]
        crc = zlib.crc32(record, self._crc)
        if not record or line[:9] != b"%08x " % crc or line[-1:] != b"\n":
            return None
        self._crc = crc
        return record

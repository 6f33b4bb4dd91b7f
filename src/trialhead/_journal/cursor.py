"""Walks a journal's lines across its files, checks each, and tells a torn end from damage."""

from __future__ import annotations

import bisect
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, cast

import msgspec

from trialhead._journal.errors import JournalDamagedError, NewerFormatError
from trialhead._journal.segments import FORMAT, MAX_LINE_BYTES, Framer, Header, Position, Span, widest
from trialhead._storage import Storage, map_in_threads
from trialhead._storage.base import CHUNK_BYTES

MAX_HEADER_BYTES = 4096
PREFETCH_BYTES = 1 << 20  # Larger files are streamed.
PREFETCH_FILES = 32


class Cursor:
    """A place in a journal, which moves only forward."""

    def __init__(self, storage: Storage) -> None:
        self.segment = self.records = 0
        self.header = Header(FORMAT)  # Of `segment`.
        self.span = Span(1, 1)  # The file that it is in,
        self.offset = self.line = 0  # and the good bytes and lines there so far.
        self.torn = b""  # What `lines` last found at the end, instead of a whole line.
        self._storage = storage
        self._checksum, self._framer = 0, Framer()
        self._fetched: dict[Span, bytes] = {}
        self.use({})

    def use(self, files: dict[Span, int]) -> None:
        """Takes a new listing. Its place stays, also if that is in another file now."""
        self.files, self._spans = files, widest(files)
        self.last_segment = self._spans[-1].last if files else 0

    def add(self, number: int) -> None:
        """Takes a segment that came after the listing."""
        self._spans.append(Span(number, number))
        self.files[self._spans[-1]], self.last_segment = PREFETCH_BYTES, number  # Its size is not known.

    @property
    def position(self) -> Position:
        return Position(self.segment, self.records, self._checksum, self._framer.crc, self.header.format)

    def lines(self, promised: int = 0, block: Span | None = None) -> Iterator[tuple[bytes, bytes | None]]:
        """Each further line, and its record unless it is a header. A new cursor can read just a `block`."""
        self.torn, number = b"", self.segment or 1
        if block:
            header, number = self._header_at(block.first), block.first
            self.segment, self.records = number - 1, header.after if header else 0
        try:
            while self.last_segment or self.segment:
                span = self._holding(number)
                following = None if span.is_merged else self._header_at(number + 1)
                yield from self._read(span, following.after if following else math.inf, promised)
                if following and (lacking := following.after - self.records) > 0:
                    raise self.damaged(f"it is cut short, {lacking:,} records too early")
                if span.last >= (block.last if block else self.last_segment):
                    break
                number = span.last + 1
        finally:
            self._fetched.clear()
        if self.records + bool(self.torn) < promised:
            raise self.damaged(f"it is cut short, for it had at least {promised:,} records")

    def skip_to(self, position: Position) -> bool:
        """Moves a new cursor there, if the bytes before it are the same. Decodes nothing but headers."""
        checksum, after, span = 0, 0, self._holding(1)
        while True:
            following = self._header_at(span.last + 1)
            is_there = span.last >= position.segment
            end = position.records if is_there else following.after if following else math.inf
            if end > (following.after if following else position.records):
                return False
            count = int(end) - after + min(span.last, position.segment) - span.first + 1
            with self.open(span) as stream:
                size, checksum = _pass_over(stream, count, checksum)
            if is_there:
                break
            after, span = int(end), self._holding(span.last + 1)
        if checksum != position.checksum:
            return False
        self.segment, self.records, self.header = position.segment, position.records, Header(position.format)
        self.span, self.offset, self.line = span, size, count
        self._checksum, self._framer = checksum, Framer(position.line_crc)
        return True

    def _header_at(self, number: int) -> Header | None:
        """Of the file that begins with that segment. What is wrong with one is told when its turn comes."""
        if number <= self.last_segment:
            with suppress(FileNotFoundError, JournalDamagedError), self.open(self._holding(number)) as stream:
                header = _parse_header(Framer().unframe(stream.readline(MAX_HEADER_BYTES)))
                return header if header and header.format <= FORMAT and header.segment == number else None
        return None

    def damaged(self, detail: str) -> JournalDamagedError:
        return JournalDamagedError(self.uri, self.line + 1, self.offset, self.records, detail)

    @property
    def uri(self) -> str:
        return self._storage.uri_of(self.span.path)

    def _holding(self, number: int) -> Span:
        index = bisect.bisect(self._spans, (number + 1,)) - 1
        return (
            self._spans[index] if index >= 0 and self._spans[index].last >= number else Span(number, number)
        )

    def _read(self, span: Span, end: float, promised: int) -> Iterator[tuple[bytes, bytes | None]]:
        """The rest of one file, up to record `end`."""
        self.torn = b""
        if span != self.span:
            self.span, self.offset, self.line = span, 0, 0
        try:
            with self.open(span) as stream:
                if self.segment < span.first:
                    yield self._begin_segment(stream.readline(MAX_HEADER_BYTES)), None
                else:
                    self._find_place(stream)
                while self.records < end and (line := stream.readline(MAX_LINE_BYTES)):
                    record = self._framer.unframe(line)
                    if record is not None:
                        self.records += 1
                        self._count(line)
                        yield line, record
                    elif self.segment < span.last:
                        yield self._begin_segment(line), None
                    elif not span.is_merged and _is_torn(line, stream, self.records >= promised):
                        self.torn = line
                        break
                    else:
                        raise self.damaged("the line does not match its checksum")
        except FileNotFoundError:
            if self.segment < span.first:
                raise self.damaged("the file is gone, though later ones exist") from None
            raise
        if self.segment < span.last:
            raise self.damaged(f"it ends in segment {self.segment}")

    def _find_place(self, stream: IO[bytes]) -> None:
        if not self.offset:  # Its segment has been merged into this file since it was last read.
            header = _parse_header(Framer().unframe(stream.readline(MAX_HEADER_BYTES)))
            if header is None:
                raise self.damaged("its header does not match its checksum")
            self.line = self.records - header.after + self.segment - self.span.first + 1
            stream.seek(0)
            self.offset, _ = _pass_over(stream, self.line)
        stream.seek(self.offset)

    def _begin_segment(self, line: bytes) -> bytes:
        framer = Framer()
        header = _parse_header(framer.unframe(line))
        if header is None:
            claimed = _parse_header(line[9:])
            detail = f"{'the line' if self.line else 'its header'} does not match its checksum"
            if claimed and claimed.format > FORMAT:
                detail += f", and names format {claimed.format}, newer than our {FORMAT}"
            raise self.damaged(detail if line else "it is empty")
        if header.format > FORMAT:
            raise NewerFormatError(self.uri, header.version, f"format {header.format}, not {FORMAT}")
        if (header.segment, header.after) != (self.segment + 1, self.records):
            raise self.damaged(f"it is segment {header.segment}, and follows record {header.after:,}")
        self.segment, self.header, self._framer = header.segment, header, framer
        self._count(line)
        return line

    def _count(self, line: bytes) -> None:
        self.line += 1
        self.offset += len(line)
        self._checksum = zlib.crc32(line, self._checksum)

    @contextmanager
    def open(self, span: Span) -> Iterator[IO[bytes]]:
        """The file's lines, decompressed."""
        if span not in self._fetched and self._is_small(span) and not self._storage.local_root:
            self._prefetch(span)
        fetched = self._fetched.get(span)
        with self._storage.open(span.path) if fetched is None else io.BytesIO(fetched) as stream:
            if not span.is_merged:
                yield stream
                return
            import gzip

            try:
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stream, mode="rb"))
            except (gzip.BadGzipFile, zlib.error, EOFError) as error:
                raise self.damaged(f"it can't be decompressed ({error})") from None

    def _is_small(self, span: Span) -> bool:
        return self.files.get(span, PREFETCH_BYTES) < PREFETCH_BYTES

    def _prefetch(self, first: Span) -> None:
        def fetch(span: Span) -> bytes | None:
            with suppress(FileNotFoundError):
                return self._storage.read(span.path)
            return None

        index = bisect.bisect_left(self._spans, first)
        ahead = list(filter(self._is_small, self._spans[index : index + PREFETCH_FILES]))
        fetched = zip(ahead, map_in_threads(fetch, ahead, self._storage.transfers), strict=True)
        self._fetched = {it: data for it, data in self._fetched.items() if it.last == first.first - 1}
        self._fetched.update((span, data) for span, data in fetched if data is not None)


def _is_torn(line: bytes, stream: IO[bytes], is_unpromised: bool) -> bool:
    if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
        return True
    return is_unpromised and not line.endswith(b"}\n") and not stream.read(1)


def _pass_over(stream: IO[bytes], lines: int, checksum: int = 0) -> tuple[int, int]:
    """The size of so many lines, and the checksum continued over them. The stream may be left beyond them."""
    size = 0
    while lines > 0 and (chunk := stream.read(CHUNK_BYTES)):
        found = chunk.count(b"\n")
        if found >= lines:
            chunk = chunk[: len(chunk) - len(chunk.split(b"\n", lines)[-1])]
        lines, size, checksum = lines - found, size + len(chunk), zlib.crc32(chunk, checksum)
    return size, checksum


def _parse_header(record: bytes | None) -> Header | None:
    try:
        return msgspec.json.decode(record or b"", type=Header)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None

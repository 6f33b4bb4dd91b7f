"""Replays a journal, and tells a torn end from damage."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import IO

import msgspec

from trialhead._journal import codec
from trialhead._journal.errors import JournalDamagedError, NewerFormatError, accepts_damage
from trialhead._journal.lease import is_live, latest_claim
from trialhead._journal.secrets import hide_stored_secrets
from trialhead._journal.segments import FORMAT, MAX_LINE_BYTES, Framer, Header, list_segments, segment_path
from trialhead._model import layout
from trialhead._model.errors import NotARunError
from trialhead._model.events import Event
from trialhead._model.secrets import Secrets
from trialhead._storage import Storage, map_in_threads

MAX_HEADER_BYTES = 4096
PREFETCH_BYTES = 1 << 20  # Larger segments are streamed.
PREFETCH_SEGMENTS = 32
NEARBY_SHOWN = 8
NEARBY_SEARCHED = 40


def is_run(storage: Storage) -> bool:
    return storage.exists(segment_path(1)) or bool(list_segments(storage))


def read_journal(storage: Storage, tolerant: bool = False) -> JournalReader:
    """With `tolerant`, damage ends the events and is left in `.damage` instead of being raised."""
    if not is_run(storage):
        raise NotARunError(storage.uri, _runs_near(storage))
    return JournalReader(storage, tolerant or accepts_damage())


def _runs_near(storage: Storage) -> tuple[str, ...]:
    import difflib

    found: list[str] = []
    parent, name = storage.parent(), storage.path.rpartition("/")[2]
    with suppress(OSError):
        found += [above.uri for above in (parent, parent.parent()) if above.exists(layout.JOURNAL)][:1]
        for folder in () if found else (storage, parent):
            names = difflib.get_close_matches(name, folder.folders(), NEARBY_SEARCHED, cutoff=0)
            found += [folder.uri_of(it) for it in names if folder.child(it).exists(segment_path(1))]
    return tuple(dict.fromkeys(found))[:NEARBY_SHOWN]


class JournalReader:
    """Yields the events that it has not yielded yet, so iterating again follows a live run."""

    def __init__(self, storage: Storage, tolerant: bool = False, for_writer: bool = False) -> None:
        self.notices: list[str] = []
        self.damage: JournalDamagedError | None = None
        self.secrets = Secrets()  # Those that format 1 stored. The events come without them.
        self.records = 0
        self.segment = self.last_segment = 0
        self.offset = 0  # Just past the last good line of `segment`.
        self._storage, self._tolerant, self._for_writer = storage, tolerant, for_writer
        self._line = 0
        self._framer = Framer()
        self._version, self._format = "?", FORMAT
        self._sizes: dict[int, int] = {}
        self._fetched: dict[int, bytes] = {}

    def __iter__(self) -> Iterator[Event]:
        try:
            if self.damage is None:
                yield from self._read_on()
        except JournalDamagedError as damage:
            self.damage = damage
            if accepts_damage():
                self.notices.append(
                    f"The journal is read only up to damage at line {damage.line} of {damage.file}."
                )
        finally:
            self._fetched.clear()
        if self.damage is not None and not self._tolerant:
            raise self.damage

    def _read_on(self) -> Iterator[Event]:
        _, claim = latest_claim(self._storage)  # First, so that the journal is no shorter than it says.
        promised = claim.records if claim else 0
        self._find_segments()
        torn = b""
        if self.segment == 0 and self.last_segment:
            self._enter(1)
        while self.segment:
            following = self._peek(self.segment + 1)
            torn = yield from self._read_segment(following.after if following else None, promised)
            if self.segment >= self.last_segment:
                break
            if following and self.records < following.after:
                raise self._damaged(f"it is cut short, {following.after - self.records:,} records too early")
            self._enter(self.segment + 1)
        if self.records + bool(torn) < promised:
            raise self._damaged(f"it is cut short, for it had at least {promised:,} records")
        if torn and (self._for_writer or not is_live(claim, self._storage)):
            notice = (
                f"An incomplete last record ({len(torn):,} bytes) of {self._file()} was ignored. "
                "A write that a kill or a full disk cuts short leaves one."
            )
            if notice not in self.notices:
                self.notices.append(notice)

    def _find_segments(self) -> None:
        if not self.last_segment:
            self._sizes = list_segments(self._storage)
            self.last_segment = max(self._sizes, default=0)
        else:
            while self._storage.is_file(segment_path(self.last_segment + 1)):
                self.last_segment += 1

    def _open(self, number: int) -> IO[bytes]:
        if self._storage.local_root or self._sizes.get(number, PREFETCH_BYTES) >= PREFETCH_BYTES:
            return self._storage.open(segment_path(number))
        if number not in self._fetched:
            self._prefetch(number)
        return io.BytesIO(self._fetched[number])

    def _prefetch(self, first: int) -> None:
        ahead = range(first, first + PREFETCH_SEGMENTS)
        numbers = [it for it in ahead if self._sizes.get(it, PREFETCH_BYTES) < PREFETCH_BYTES]
        fetched = map_in_threads(
            self._storage.read, list(map(segment_path, numbers)), self._storage.transfers
        )
        self._fetched = {it: data for it, data in self._fetched.items() if it == first - 1}
        self._fetched.update(zip(numbers, fetched, strict=True))

    def _peek(self, number: int) -> Header | None:
        """None if there is no sound header. `_enter` says what is wrong with it, when its turn comes."""
        if number <= self.last_segment:
            with suppress(FileNotFoundError), self._open(number) as stream:
                header = _parse_header(Framer().unframe(stream.readline(MAX_HEADER_BYTES)))
                return header if header and header.format <= FORMAT and header.segment == number else None
        return None

    def _enter(self, number: int) -> None:
        self.segment, self.offset, self._line, self._framer = number, 0, 0, Framer()
        try:
            with self._open(number) as stream:
                line = stream.readline(MAX_HEADER_BYTES)
        except FileNotFoundError:
            raise self._damaged("the file is gone, though later ones exist") from None
        header = _parse_header(self._framer.unframe(line))
        if header is None:
            claimed = _parse_header(line[9:])
            newer = f", and names format {claimed.format}, newer than our {FORMAT}" if claimed else ""
            newer = newer if claimed and claimed.format > FORMAT else ""
            raise self._damaged(f"its header does not match its checksum{newer}" if line else "it is empty")
        if header.format > FORMAT:
            raise NewerFormatError(self._file(), header.version, f"format {header.format}, not {FORMAT}")
        if (header.segment, header.after) != (number, self.records):
            raise self._damaged(f"it is segment {header.segment}, and follows record {header.after:,}")
        self.offset, self._line, self._version = len(line), 1, header.version
        self._format = header.format

    def _read_segment(self, end: int | None, promised: int) -> Generator[Event, None, bytes]:
        """Returns the torn line at the journal's end, if there is one."""
        with self._open(self.segment) as stream:
            stream.seek(self.offset)
            while (end is None or self.records < end) and (line := stream.readline(MAX_LINE_BYTES)):
                record = self._framer.unframe(line)
                if record is None:
                    if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                        return line
                    if self.records >= promised and not line.endswith(b"}\n") and not stream.read(1):
                        return line
                    raise self._damaged("the line does not match its checksum")
                try:
                    event = codec.decode(record)
                except ValueError as error:
                    raise NewerFormatError(self._file(), self._version, str(error)) from None
                self.records += 1
                self._line += 1
                self.offset += len(line)
                yield hide_stored_secrets(event, self.secrets, self.records) if self._format == 1 else event
        return b""

    def _file(self) -> str:
        return self._storage.uri_of(segment_path(self.segment or 1))

    def _damaged(self, detail: str) -> JournalDamagedError:
        return JournalDamagedError(self._file(), self._line + 1, self.offset, self.records, detail)


def _parse_header(record: bytes | None) -> Header | None:
    try:
        return msgspec.json.decode(record or b"", type=Header)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None

"""Turns a journal into events, and follows one that grows or is being merged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from trialhead._journal import codec
from trialhead._journal.cursor import Cursor
from trialhead._journal.errors import JournalDamagedError, NewerFormatError, accepts_damage
from trialhead._journal.lease import is_live, latest_claim
from trialhead._journal.secrets import hide_stored_secrets
from trialhead._journal.segments import Position, Span, list_files, segment_path, widest
from trialhead._model import layout
from trialhead._model.errors import NotARunError
from trialhead._model.events import Event
from trialhead._model.secrets import Secrets
from trialhead._storage import Storage

LISTING_PAGE = 1000  # Files that an object store lists in one request.
NEARBY_SHOWN = 8
NEARBY_SEARCHED = 40


def is_run(storage: Storage) -> bool:
    return storage.exists(segment_path(1)) or bool(list_files(storage))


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
        self.cursor = Cursor(storage)
        self.first_segments: dict[int, int] = {}  # Of each driver, by its lease.
        self._storage, self._tolerant, self._for_writer = storage, tolerant, for_writer
        self._unsound: set[tuple[Span, int]] = set()  # Bad merged files, whose sources are read instead.
        self._refusal: NewerFormatError | None = None

    @property
    def position(self) -> Position:
        """Just past the latest event that it yielded."""
        return replace(self.cursor.position, follows_secrets=bool(self.secrets))

    def skip_to(self, position: Position) -> bool:
        """Has a new reader begin there, if the journal up to there is byte for byte what it was.

        If it is not, nothing changes, and reading from the start finds any damage.
        """
        if position.follows_secrets:
            return False
        self._list_files()
        try:
            return self.cursor.skip_to(position)
        except (FileNotFoundError, JournalDamagedError):
            return False

    def __iter__(self) -> Iterator[Event]:
        if self._refusal is not None:
            raise self._refusal
        try:
            if self.damage is None:
                yield from self._read_on()
        except JournalDamagedError as damage:
            self.damage = damage
            if accepts_damage():
                self.notices.append(
                    f"The journal is read only up to damage at line {damage.line} of {damage.file}."
                )
        if self.damage is not None and not self._tolerant:
            raise self.damage

    def _read_on(self) -> Iterator[Event]:
        _, claim = latest_claim(self._storage)  # First, so that the journal is no shorter than it says.
        cursor = self.cursor
        if len(cursor.files) < LISTING_PAGE:
            self._list_files()
        else:
            while self._storage.is_file(segment_path(cursor.last_segment + 1)):
                cursor.add(cursor.last_segment + 1)
        while True:
            try:
                for _, record in cursor.lines(claim.records if claim else 0):
                    if record is None:
                        self.first_segments.setdefault(cursor.header.lease, cursor.segment)
                    else:
                        yield self._decode(record)
                break
            except (FileNotFoundError, JournalDamagedError):
                if not self._finds_other_files():
                    raise
        if cursor.torn and (self._for_writer or not is_live(claim, self._storage)):
            notice = (
                f"An incomplete last record ({len(cursor.torn):,} bytes) of {cursor.uri} was ignored. "
                "A write that a kill or a full disk cuts short leaves one."
            )
            if notice not in self.notices:
                self.notices.append(notice)

    def _decode(self, record: bytes) -> Event:
        header = self.cursor.header
        try:
            event = codec.decode(record)
        except ValueError as error:
            self._refusal = NewerFormatError(self.cursor.uri, header.version, str(error))
            raise self._refusal from None
        return hide_stored_secrets(event, self.secrets, self.cursor.records) if header.format == 1 else event

    def _list_files(self) -> None:
        self.cursor.use(dict(list_files(self._storage).items() - self._unsound))

    def _finds_other_files(self) -> bool:
        """Whether the trouble may be a merge's: one since the listing, or one that was cut off halfway."""
        cursor, failed = self.cursor, self.cursor.span
        before = {it for it in cursor.files.items() if it[0].is_merged}
        self._list_files()
        if before != {it for it in cursor.files.items() if it[0].is_merged}:
            return True
        sources = widest(span for span in cursor.files if failed.holds(span) and span != failed)
        if failed not in cursor.files or sum(span.width for span in sources) < failed.width:
            return False
        self._unsound.add((failed, cursor.files[failed]))
        self._list_files()
        return True

"""The append-only log of a run: codec, writer, reader and lease."""

from trialhead._journal.errors import JournalDamagedError, LeaseLostError, NewerFormatError, RunBusyError
from trialhead._journal.lease import Holder, last_word, lease_holder
from trialhead._journal.reader import JournalReader, is_run, read_journal
from trialhead._journal.segments import Position
from trialhead._journal.writer import JournalWriter

__all__ = [
    "Holder",
    "JournalDamagedError",
    "JournalReader",
    "JournalWriter",
    "LeaseLostError",
    "NewerFormatError",
    "Position",
    "RunBusyError",
    "is_run",
    "last_word",
    "lease_holder",
    "read_journal",
]

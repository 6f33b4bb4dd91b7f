"""The append-only log of a run: codec, writer, reader and lease."""

from trialhead.journal.errors import JournalDamagedError, LeaseLostError, NewerFormatError, RunBusyError
from trialhead.journal.lease import Holder, last_word, lease_holder
from trialhead.journal.reader import JournalReader, is_run, read_journal
from trialhead.journal.writer import JournalWriter

__all__ = [
    "Holder",
    "JournalDamagedError",
    "JournalReader",
    "JournalWriter",
    "LeaseLostError",
    "NewerFormatError",
    "RunBusyError",
    "is_run",
    "last_word",
    "lease_holder",
    "read_journal",
]

"""Goes on from a damaged journal's last good record, when the user asks for that."""

from __future__ import annotations

import time

from trialhead._journal.lease import Lease
from trialhead._journal.reader import JournalReader
from trialhead._journal.segments import list_segments, segment_path
from trialhead._model import layout
from trialhead._storage import Storage


def set_damage_aside(storage: Storage, lease: Lease) -> str | None:
    """Cuts the journal at the damage, after copying all that it cuts. Returns what to tell the user."""
    reader = JournalReader(storage, tolerant=True, for_writer=True)
    for _ in reader:
        pass
    damage = reader.damage
    if damage is None:
        return None
    aside = f"{layout.INTERNAL}/damaged-{time.strftime('%Y%m%d-%H%M%S')}-{lease.number}"
    affected = sorted(number for number in list_segments(storage) if number >= reader.segment)
    for number in affected:
        storage.copy(segment_path(number), f"{aside}/{number:08d}.log")
    storage.make_durable(aside)
    lease.renew(reader.records)
    keeps_lines = reader.offset > 0
    storage.remove(segment_path(number) for number in reversed(affected[keeps_lines:]))
    if keeps_lines:
        with storage.open(segment_path(reader.segment)) as stream:
            good = stream.read(reader.offset)
        storage.write(segment_path(reader.segment), good)
    return (
        f"The journal was damaged in {damage.file} at line {damage.line}: {damage.detail}. The run goes on "
        f"from its first {damage.good_records:,} records, and the rest is kept in {storage.uri_of(aside)}."
    )

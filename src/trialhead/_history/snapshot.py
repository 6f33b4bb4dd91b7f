"""An `Archive` as it stood at one point of the journal, so that a reader need fold only what came after.

Only the driver writes it. It is a cache: whatever is wrong with it, a reader just starts at the beginning.
"""

from __future__ import annotations

import itertools
import os
import sys
import zlib
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from trialhead._core.state import Attempt, Job, RunState, StoredCheckpoint, Summary
from trialhead._history.archive import Archive
from trialhead._history.catalog import COLUMNS, Catalog, Deletions
from trialhead._history.errors import FailureDigest
from trialhead._history.pages import Codec, DamagedPageError, Pages, frame, read_frame
from trialhead._journal import JournalReader, Position
from trialhead._model import layout
from trialhead._model.lazy import collector_paused
from trialhead._model.version import VERSION

PAGES, SNAPSHOT = f"{layout.CACHE}/pages", f"{layout.CACHE}/snapshot"
_FIELDS = [kind.__struct_fields__ for kind in (RunState, Job, Attempt, Summary, StoredCheckpoint)]
# The checksums start from this, so what another version wrote reads as damaged.
_SEED = zlib.crc32(repr((VERSION, sys.byteorder, COLUMNS, _FIELDS, FailureDigest._fields)).encode())
_JOB_INDEXES = ("jobs", "pending", "paused", "live")


class _Head(Struct):
    position: Position
    pages_end: int
    pages_seed: int
    state: RunState  # Without its jobs and checkpoints, which are in the pages.
    jobs: dict[str, list[str]]  # The keys of each of `_JOB_INDEXES`.
    checkpoints: list[int]
    basis: str
    deletions: list[tuple[str, Deletions]]


_HEAD, _LIST, _FAILURES = Codec(_Head), Codec(list[Any]), Codec(list[tuple[FailureDigest, ...]])


def _columns(catalog: Catalog) -> Iterator[tuple[Any, Codec[Any]]]:
    for name, column in catalog.columns.items():
        yield column, _FAILURES if name == "failures" else _LIST
    yield from (
        (it, _LIST) for it in (catalog.job_pages, catalog.checkpoint_pages, catalog.checkpoint_states)
    )


def save(archive: Archive, root: str, position: Position) -> None:
    """`position` is just past the archive's latest event, and `root` is the run's folder."""
    archive.write_all()
    state, catalog, pages = archive.state, archive.catalog, archive.pages
    path, partial = f"{root}/{SNAPSHOT}", f"{root}/{SNAPSHOT}.partial"
    if pages.path is None or not os.path.exists(pages.path):  # No reader could get at the pages.
        with suppress(OSError):
            os.unlink(path)
        return
    jobs = {name: list(getattr(state, name)) for name in _JOB_INDEXES}
    bare = replace(state, checkpoints={}, **{name: {} for name in _JOB_INDEXES})
    checkpoints, deletions = list(state.checkpoints), list(catalog.deletions.items())
    head = _Head(position, pages.end, pages.seed, bare, jobs, checkpoints, catalog.basis, deletions)
    with suppress(OSError):
        os.unlink(partial)
    with suppress(OSError):
        with open(partial, "xb") as file:
            file.write(frame(_HEAD.encode(head), _SEED))
            for column, codec in _columns(catalog):
                file.write(
                    frame(column.tobytes() if isinstance(column, array) else codec.encode(column), _SEED)
                )
        os.replace(partial, path)


@collector_paused()
def load(archive: Archive, root: str, journal: JournalReader) -> None:
    """Moves a new archive and a new reader ahead to the snapshot, if there is one that still holds."""
    catalog = Catalog()
    try:
        head = _read(f"{root}/{SNAPSHOT}", catalog)
        pages = Pages.continuing(f"{root}/{PAGES}", head.pages_end, head.pages_seed)
    except (OSError, ValueError, DamagedPageError):
        return
    if head.state.only_sweep != archive.state.only_sweep or not journal.skip_to(head.position):
        return
    catalog.basis, catalog.deletions = head.basis, dict(head.deletions)
    catalog.index_of = dict(zip(catalog.columns["id"], itertools.count()))
    state = archive.state = head.state
    archive.catalog, archive.pages = catalog, pages
    archive.resume(head.position.records, head.jobs["jobs"], head.checkpoints)
    for name, ids in head.jobs.items():
        setattr(state, name, {job: state.jobs[job] for job in ids})


def _read(path: str, catalog: Catalog) -> _Head:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        end = os.fstat(file).st_size
        head, offset = read_frame(file, 0, end, _SEED)
        for column, codec in _columns(catalog):
            data, offset = read_frame(file, offset, end, _SEED)
            if isinstance(column, array):
                column.frombytes(data)
            else:
                column.extend(codec.decode(data))
        return _HEAD.decode(head)
    finally:
        os.close(file)

"""Every checkpoint that a run ever saved, checked against what storage holds now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from trialhead._checkpoints import verify
from trialhead._checkpoints.manifest import Fault
from trialhead._checkpoints.removal import removal_progress
from trialhead._core.state import CheckpointState, StoredCheckpoint
from trialhead._history.history import History
from trialhead._history.reader import RunReader, read_each_sweep
from trialhead._model.errors import TrialheadError
from trialhead._model.units import format_moment
from trialhead._storage import Storage, StorageError, map_in_threads

KEPT: tuple[CheckpointState, ...] = ("present", "deleting", "missing", "damaged")  # Not deleted by us.


class LedgerEntry(Struct, frozen=True):
    checkpoint: StoredCheckpoint  # As the journal has it.
    state: Literal["present", "deleted", "missing", "damaged"]
    reason: str | None = None  # Whole sentences: who removed it and why, or all that is known.
    detail: str = ""  # What differs from its manifest.
    clues: tuple[str, ...] = ()  # Lifecycle rules and delete markers.
    unconfirmed: bool = False  # We had begun to delete it, and something else may have done the rest.


def check_checkpoints(
    run: History, digests: bool = False, earlier_sweeps: bool = False, only: Iterable[int] | None = None
) -> list[LedgerEntry]:
    """Oldest first. Compares sizes, or with `digests` reads every file. An unfinished upload is left out.

    `earlier_sweeps` adds those of the other sweeps of its name, unless the run was opened as one sweep.
    `only` has the ids to check, in place of all.
    """
    storage = run.storage
    has_others = run.state.other_folders and run.state.only_sweep is None
    sweeps = read_each_sweep(storage) if earlier_sweeps and has_others else [run]
    saved = [
        sweep.every_checkpoint[number]
        for sweep in sweeps
        for number in (sweep.catalog.checkpoints_in(*KEPT, "deleted") if only is None else only)
    ]
    newest = {it.path: it for it in saved}
    entries = map_in_threads(
        lambda it: _check(storage, it, digests, newest[it.path] is not it), saved, storage.transfers
    )
    while run.driver_alive and (lost := [n for n, entry in enumerate(entries) if _may_be_outdated(entry)]):
        # It may have deleted or moved one since we read the journal. If so, it wrote that down first.
        newer = RunReader(storage, run.state.only_sweep, tolerant=True).read_on().every_checkpoint
        before = {n: entries[n].checkpoint for n in lost}
        now = {n: _later_state_of(it, newer) for n, it in before.items()}
        changed = [n for n in lost if (now[n].state, now[n].path) != (before[n].state, before[n].path)]
        if not changed:
            break
        for n in changed:
            entries[n] = _check(storage, now[n], digests)
    return entries


def _may_be_outdated(entry: LedgerEntry) -> bool:
    return bool(entry.detail) and entry.checkpoint.state in ("present", "deleting")


def _later_state_of(checkpoint: StoredCheckpoint, newer: Mapping[int, StoredCheckpoint]) -> StoredCheckpoint:
    found = newer.get(checkpoint.id, checkpoint)
    return found if found.begun_at == checkpoint.begun_at else checkpoint  # Else it is another sweep's.


def _check(
    storage: Storage, checkpoint: StoredCheckpoint, digests: bool, name_reused: bool = False
) -> LedgerEntry:
    if checkpoint.state == "deleting" and checkpoint.committed_at is not None:
        return _check_unfinished(storage, checkpoint, digests, name_reused)
    if checkpoint.state in ("deleting", "deleted"):
        return _deleted(storage, checkpoint, checkpoint.unconfirmed)
    if name_reused and (checkpoint.state == "missing" or checkpoint.state == "damaged"):
        return _lost(storage, checkpoint, (checkpoint.state, str(checkpoint.reason)))
    fault = _fault_of(storage, checkpoint, digests)
    if fault is not None:
        return _lost(storage, checkpoint, fault)
    if checkpoint.state == "present":
        return LedgerEntry(checkpoint, "present")
    was = f"It was {checkpoint.state} at {format_moment(checkpoint.gone_at)} ({checkpoint.reason})"
    return LedgerEntry(checkpoint, "present", f"{was} and is back, but the run no longer resumes from it.")


def _check_unfinished(
    storage: Storage, checkpoint: StoredCheckpoint, digests: bool, name_reused: bool
) -> LedgerEntry:
    """The journal has the intent to delete it, and no outcome."""
    fault: Fault | None = ("missing", "a later checkpoint has its folder") if name_reused else None
    if (fault := fault or _fault_of(storage, checkpoint, digests)) is None:
        due = f"since {format_moment(checkpoint.gone_at)} ({checkpoint.reason})"
        return LedgerEntry(checkpoint, "present", f"It is due for deletion {due}. A restore tries again.")
    progress = removal_progress(storage, checkpoint)
    if progress == "none":
        return _lost(storage, checkpoint, fault)
    return _deleted(storage, checkpoint, progress == "unknown")


def _deleted(storage: Storage, checkpoint: StoredCheckpoint, unconfirmed: bool) -> LedgerEntry:
    at, why = format_moment(checkpoint.gone_at), checkpoint.reason
    if unconfirmed:
        reason = (
            f"trialhead had begun to delete it ({why}), and has no record of the outcome. "
            "It can't tell whether it took the files, or something else did."
        )
    elif checkpoint.is_rays:
        reason = f"Ray deleted it, before trialhead went on with its sweep: {why}."
    elif why and why.kind == "replaced":
        reason = f"Your own code replaced it at {at}: {why}. trialhead removed no file."
    elif checkpoint.committed_at is None and checkpoint.by_user:
        reason = f"trialhead gave it up at {at}: {why}. It removed none of the files that your code wrote."
    elif why and why.kind == "incomplete":
        reason = f"trialhead gave it up at {at}, and cleared its folder of anything left: {why}."
    else:
        reason = f"trialhead deleted it at {at}: {why}."
        if storage.local_root is None:
            reason += (
                " It was whole just before. The store doesn't say whether something else took the files "
                "in between."
            )
    reason += " Some files may remain until the next restore." * (checkpoint.state == "deleting")
    return LedgerEntry(checkpoint, "deleted", reason, unconfirmed=unconfirmed)


def _fault_of(storage: Storage, checkpoint: StoredCheckpoint, digests: bool) -> Fault | None:
    try:
        return verify(storage, checkpoint.path, checkpoint.files, digests)
    except FileNotFoundError as error:
        return "damaged", f"{error.filename} went away while it was being checked"
    except StorageError as error:
        if error.kind not in ("denied", "other"):  # Then it is the store, and not this checkpoint.
            raise
        return "damaged", f"it can't be read ({error.error})"


def _lost(storage: Storage, checkpoint: StoredCheckpoint, fault: Fault) -> LedgerEntry:
    state, detail = fault
    clues: list[str] = []
    with suppress(TrialheadError):
        clues = storage.removal_clues(checkpoint.path, checkpoint.committed_at or checkpoint.begun_at)
    verb = "delete" if state == "missing" else "change"
    seen = f"It was last seen whole at {format_moment(checkpoint.last_seen_at)}"
    if checkpoint.state in ("missing", "damaged"):
        seen += f", and found {checkpoint.state} at {format_moment(checkpoint.gone_at)}"
    reason = " ".join([f"trialhead did not {verb} it, but {detail}. {seen}.", *clues])
    return LedgerEntry(checkpoint, state, reason, detail, tuple(clues))

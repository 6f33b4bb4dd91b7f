"""Gets a checkpoint's files into run storage."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable

from trialhead._checkpoints import ranks
from trialhead._checkpoints.checkpoint import Checkpoint, is_own_folder, path_within, storage_of
from trialhead._checkpoints.claims import Peers, Settlement, agree
from trialhead._checkpoints.folders import copy_empty_folders, copy_files
from trialhead._checkpoints.manifest import digest_stored, list_stored
from trialhead._model import layout
from trialhead._model.lazy import lazy_pattern
from trialhead._model.specs import StoredFile
from trialhead._storage import Entry, Storage, join, map_in_threads

_EARLIER_CHECKPOINT = lazy_pattern(r"checkpoint_\d[^/]*/")


def upload_checkpoint(
    source: Checkpoint, storage: Storage, path: str, peers: Peers | None = None
) -> tuple[StoredFile, ...]:
    """Stores this rank's part of the folder, and returns its manifest."""
    origin, target = storage_of(source), storage.child(path)
    if not origin.exists(""):
        raise FileNotFoundError(
            f"The checkpoint's folder {origin.uri} does not exist. If it is a temporary folder, "
            "report the checkpoint before leaving the `with` block."
        )
    if origin.local_root is not None and not os.path.isdir(origin.local_root):
        raise NotADirectoryError(
            f"A checkpoint is a folder, and {origin.uri} is a file. Give the folder that holds it."
        )
    if origin.location == target.location and origin.kind == target.kind:
        return tuple(digest_stored(storage, path, list_stored(storage, path)))
    skip = _own_files(origin, storage, path)
    files = _files_to_store(source, skip, alone=peers is None)
    copy_empty_folders(origin, target, skip)
    stored: tuple[StoredFile, ...] = ()
    if peers is None:
        agreed = Settlement(is_empty=not files)
    elif peers.are_higher:  # It need not wait for them, and is read for comparison while it uploads.
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1, "trialhead-claim") as thread:
            agreeing = thread.submit(agree, peers, path, origin, files)
            stored = _store_part(origin, target, files, Settlement())
        agreed, files = agreeing.result(), {}
    else:
        agreed = agree(peers, path, origin, files)
    if agreed.is_empty and target.local_root is None and not target.exists(""):
        target.write(layout.METADATA_FILE, b"{}")  # Without a file, an object store has no folder.
    return stored + _store_part(origin, target, files, agreed)


def restore_overwritten(
    source: Checkpoint, storage: Storage, path: str, peers: Peers | None
) -> tuple[tuple[StoredFile, ...], list[str]]:
    """After the user's function has stored each rank's files, stores again those that shared a name.

    Returns them, and the shared names whose stored file is no plain copy, and so is left as it is.
    """
    origin, target = storage_of(source), storage.child(path)
    if origin.location == target.location:
        return (), []
    if peers or is_own_folder(source):
        target.remove_folder(ranks.RANKS)  # An earlier checkpoint's, if the function uses one folder again.
    if peers is None:
        return (), []
    files = _files_to_store(source, lambda _: False, alone=False)
    agreed = agree(peers, path, origin, files)
    if not agreed.differing:
        return (), []
    # Ranks that write to one file at once may leave a mix of theirs, so only its size can be compared.
    sizes = {entry.path: entry.size for entry in target.list() if entry.path in agreed.differing}
    agreed.differing = {
        name: agreed.differing[name] for name in sizes if sizes[name] in agreed.differing[name]
    }
    agreed.apart = {name: rank for name, rank in agreed.apart.items() if name in agreed.differing}
    copied = {name: entry for name, entry in files.items() if name in agreed.differing}
    return _store_part(origin, target, copied, agreed), sorted(sizes.keys() - agreed.differing.keys())


def _files_to_store(source: Checkpoint, skip: Callable[[str], bool], alone: bool) -> dict[str, Entry]:
    """A stored checkpoint that is reported again keeps its ranks' files. In an edited copy they are stale."""
    origin = storage_of(source)
    own = {} if is_own_folder(source) else ranks.own_paths(origin) or (None if alone else {})
    return {name: entry for name, entry in ranks.files_by_name(origin, own).items() if not skip(name)}


def _store_part(
    origin: Storage, target: Storage, files: dict[str, Entry], agreed: Settlement
) -> tuple[StoredFile, ...]:
    places = {
        ranks.path_apart(agreed.apart[name], name) if name in agreed.apart else name: entry
        for name, entry in files.items()
        if name not in agreed.duplicates
    }
    stored = copy_files(origin, target, places)
    if agreed.differing:
        index = json.dumps(agreed.apart, sort_keys=True).encode()
        digest = target.put(lambda: io.BytesIO(index), ranks.own_index())
        stored.append(StoredFile(ranks.own_index(), digest.size, str(digest)))
    return tuple(file for file in stored if not ranks.is_metadata(file.path))


def _own_files(origin: Storage, storage: Storage, path: str) -> Callable[[str], bool]:
    """A trial may report its working folder, and its earlier checkpoints lie there."""
    target = path_within(storage.child(path), origin)
    if target is None:
        return lambda file: False
    run = path_within(storage, origin)
    if run:
        return lambda file: f"{file}/".startswith(f"{run}/")
    beside = target[: target.rfind("/") + 1]

    def is_ours(file: str) -> bool:
        return f"{file}/".startswith((f"{target}/", f"{layout.INTERNAL}/")) or (
            file.startswith(beside) and _EARLIER_CHECKPOINT.match(file, len(beside)) is not None
        )

    return is_ours


def copy_stored(storage: Storage, path: str, to_path: str) -> None:
    source = storage.child(path)
    copy_empty_folders(source, storage.child(to_path))
    map_in_threads(
        lambda entry: storage.copy(join(path, entry.path), join(to_path, entry.path)),
        list(source.list()),
        storage.transfers,
    )

"""Copies a folder from any storage to any other, several files at a time where that helps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from trialhead._model.specs import StoredFile
from trialhead._storage import Entry, Storage, map_in_threads


def folders_with_files(storage: Storage, but: Collection[str]) -> set[str]:
    """At any depth, leaving out the top-level folders in `but`."""
    found: set[str] = set()
    tops = [name for name in storage.folders() if name not in but]
    for entries in map_in_threads(lambda top: list(storage.list(top)), tops, storage.transfers):
        for entry in entries:
            folder = entry.path
            while (folder := folder.rpartition("/")[0]) and folder not in found:
                found.add(folder)
    return found


def copy_files(source: Storage, target: Storage, files: Mapping[str, Entry]) -> list[StoredFile]:
    """Copies each entry to its key."""

    def copy_file(path: str) -> StoredFile:
        digest = target.put(lambda: source.open(files[path].path), path)
        return StoredFile(path, digest.size, str(digest))

    return map_in_threads(copy_file, sorted(files), max(source.transfers, target.transfers))


def copy_empty_folders(
    source: Storage, target: Storage, skip: Callable[[str], bool] = lambda _: False
) -> None:
    for folder in ("", *(path for path in source.empty_folders() if not skip(path))):
        target.make_folder(folder)

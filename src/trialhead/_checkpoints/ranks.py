"""Where a checkpoint keeps the files that ranks saved under one name, and how each rank gets its own back.

The lowest rank's file has the name, and any other content lies in `.trialhead-ranks/RANK/`, under the lowest
rank that saved it. `.trialhead-ranks/RANK-of-SIZE.json` says whose copy of each such file is that rank's.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping

from trialhead._model.layout import METADATA_FILE
from trialhead._storage import Entry, Storage, join
from trialhead._storage.errors import not_found

RANKS = ".trialhead-ranks"

_rank, _world_size = 0, 1
_linked: dict[int, str] = {}  # So that a checkpoint's `path` stays the same.


def set_rank(rank: int, world_size: int) -> None:
    """From now on, this process reads every checkpoint as that member of a gang."""
    global _rank, _world_size
    _rank, _world_size = rank, world_size


def own_index() -> str:
    return f"{RANKS}/{_rank}-of-{_world_size}.json"


def path_apart(rank: int, name: str) -> str:
    return join(RANKS, str(rank), name)


def is_apart(path: str) -> bool:
    return path.partition("/")[0] == RANKS


def name_of(path: str) -> str:
    """The name under which a stored file was saved. An index has none."""
    return "/".join(path.split("/")[2:]) if is_apart(path) else path


def is_metadata(path: str) -> bool:
    return name_of(path) == METADATA_FILE


def own_paths(checkpoint: Storage) -> dict[str, str] | None:
    """Where this rank's files lie apart, by name. None unless a gang of this size saved files that differ."""
    if _world_size == 1:
        return None
    try:
        holders = json.loads(checkpoint.read(own_index()))
    except FileNotFoundError:
        return None
    return {join(name): path_apart(holder, name) for name, holder in holders.items()}


def files_by_name(checkpoint: Storage, own: Mapping[str, str] | None) -> dict[str, Entry]:
    """All that is stored, or with `own` the checkpoint as that rank sees it."""
    stored = {entry.path: entry for entry in checkpoint.list()}
    if own is None:
        return stored
    if gone := next((path for path in own.values() if path not in stored), None):
        raise not_found(checkpoint.uri_of(gone))
    taken = Names(own)
    shared = {name: entry for name, entry in stored.items() if not is_apart(name) and taken.fits(name)}
    return shared | {name: stored[path] for name, path in own.items()}


def linked_folder(checkpoint: Storage, own: Mapping[str, str]) -> str:
    """A rank's view of a checkpoint on a disk, made of links. It lasts as long as the run's workers."""
    import tempfile

    files = files_by_name(checkpoint, own)
    links = tuple(sorted((name, checkpoint.uri_of(entry.path)) for name, entry in files.items()))
    if (known := _linked.get(key := hash(links))) and os.path.isdir(known):
        return known
    if scratch := os.environ.get("TRIALHEAD_SCRATCH"):
        os.makedirs(scratch, exist_ok=True)
    folder = os.path.join(tempfile.mkdtemp(prefix="rank-", dir=scratch), os.path.basename(checkpoint.path))
    for name in ("", *checkpoint.empty_folders()):
        os.makedirs(os.path.join(folder, name), exist_ok=True)
    for name, path in links:
        os.makedirs(os.path.dirname(link := os.path.join(folder, name)), exist_ok=True)
        os.symlink(path, link)
    _linked[key] = folder
    return folder


class Names:
    """The files of one folder, in which nothing can be both a file and a folder."""

    def __init__(self, files: Iterable[str] = ()) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()
        for name in files:
            self.add(name)

    def add(self, name: str) -> None:
        self._files.add(name)
        self._folders.update(_above(name))

    def fits(self, name: str) -> bool:
        return name not in self._folders and self._files.isdisjoint((name, *_above(name)))


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path

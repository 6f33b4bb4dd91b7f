"""The users' handle on a folder of saved state."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from trialhead._checkpoints import ranks
from trialhead._checkpoints.folders import copy_empty_folders, copy_files
from trialhead._model.layout import METADATA_FILE
from trialhead._storage import Storage, open_storage

_C = TypeVar("_C", bound="Checkpoint")


class Checkpoint:
    """Points at a folder, on a local disk or in remote storage. Making one copies nothing.

    Where ranks saved different files under one name, each worker of a gang of that size reads its own, and
    anyone else the lowest rank's.

    Args:
        path: A local path, a URI such as ``s3://bucket/folder``, or a path on `filesystem`.
        filesystem: A pyarrow or fsspec filesystem.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as saved:
        ...     _ = pathlib.Path(saved, "epoch").write_text("3")
        ...     checkpoint = train.Checkpoint.from_directory(saved)
        ...     with checkpoint.as_directory() as folder:
        ...         print(pathlib.Path(folder, "epoch").read_text())
        3
    """

    _is_own_folder = False

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        self._storage = open_storage(path, filesystem)

    @classmethod
    def from_directory(cls: type[_C], path: str | os.PathLike[str]) -> _C:
        """A checkpoint that points at a local folder.

        Args:
            path: The folder, which must stay until the checkpoint has been reported.
        """
        checkpoint = cls(os.path.abspath(os.path.expanduser(path)))
        checkpoint._is_own_folder = True
        return checkpoint

    @property
    def path(self) -> str:
        """The folder on `filesystem`: an absolute path, or ``bucket/prefix``."""
        if self._storage.local_root is not None and (own := ranks.own_paths(self._storage)):
            return ranks.linked_folder(self._storage, own)
        return self._storage.path

    @property
    def filesystem(self) -> Any:
        """The ``pyarrow.fs.FileSystem`` that holds `path`."""
        if self._storage.local_root is None and (own := ranks.own_paths(self._storage)):
            from trialhead._checkpoints.rank_filesystem import filesystem_with

            return filesystem_with(self._storage, own)
        return self._storage.filesystem

    def get_metadata(self) -> dict[str, Any]:
        """What `set_metadata` stored, or an empty dict."""
        try:
            metadata: dict[str, Any] = json.loads(self._storage.read(self._metadata_path()))
        except FileNotFoundError:
            return {}
        return metadata

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Replaces the metadata, which is stored as JSON in the checkpoint's folder.

        Args:
            metadata: Anything that JSON can hold, by name.
        """
        self._storage.write(self._metadata_path(), json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Adds to the metadata.

        Args:
            metadata: The new keys, and those to replace.
        """
        self.set_metadata({**self.get_metadata(), **metadata})

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copies the files into a local folder, and returns its path.

        Args:
            path: The folder. By default, a new temporary one.
        """
        import shutil
        import tempfile

        self._require_folder()
        target = open_storage(tempfile.mkdtemp(prefix="checkpoint_tmp_") if path is None else path)
        is_new = path is None or (target.local_root is not None and not target.exists(""))
        try:
            files = ranks.files_by_name(self._storage, ranks.own_paths(self._storage))
            copy_empty_folders(self._storage, target)
            copy_files(self._storage, target, files)
        except BaseException:
            if is_new:
                shutil.rmtree(target.path, ignore_errors=True)
            raise
        return target.path

    @contextmanager
    def as_directory(self) -> Iterator[str]:
        """A local folder to read from: the checkpoint's own, or a download that is removed afterwards."""
        if self._storage.local_root is not None:
            self._require_folder()
            own = ranks.own_paths(self._storage)
            yield self._storage.local_root if own is None else ranks.linked_folder(self._storage, own)
            return
        import shutil

        folder = self.to_directory()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _metadata_path(self) -> str:
        own = None if self._is_own_folder else ranks.own_paths(self._storage)
        return (own or {}).get(METADATA_FILE, METADATA_FILE)

    def _require_folder(self) -> None:
        if not self._storage.exists(""):
            raise FileNotFoundError(
                f"There is no checkpoint at {self._storage.uri}. If a run saved it, "
                "`trialhead checkpoints RUN` says what became of it."
            )

    def __fspath__(self) -> NoReturn:
        raise TypeError(
            "A Checkpoint is not a path, since it may be remote. "
            "Use `with checkpoint.as_directory() as folder:` or `checkpoint.to_directory()`."
        )

    def __repr__(self) -> str:
        return f"Checkpoint(filesystem={self._storage.kind}, path={self._storage.path})"


def checkpoint_at(storage: Storage, path: str, cls: type[_C] = Checkpoint) -> _C:  # type: ignore[assignment]
    checkpoint = cls.__new__(cls)
    checkpoint._storage = storage.child(path)
    return checkpoint


def storage_of(checkpoint: Checkpoint) -> Storage:
    return checkpoint._storage


def is_own_folder(checkpoint: Checkpoint) -> bool:
    """Whether the user put it together, as opposed to naming one that is stored."""
    return checkpoint._is_own_folder


def path_within(inner: Storage, outer: Storage) -> str | None:
    here, root = inner.location + "/", outer.location + "/"
    return here[len(root) : -1] if here.startswith(root) else None


def relative_path(checkpoint: Checkpoint, storage: Storage) -> str | None:
    """Its path if it lies inside the storage, which is "" for the root itself."""
    return path_within(storage_of(checkpoint), storage)

"""A folder on a local or mounted disk, through the standard library alone."""

from __future__ import annotations

import builtins
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from trialhead._model.units import format_bytes
from trialhead._storage.base import Digest, Entry, Opener, Storage, join
from trialhead._storage.errors import StorageError, kind_of_os_error, not_found

PARTIAL_PREFIX = ".trialhead-partial-"
LOW_SPACE_BYTES = 100_000_000
_REFUSALS = (errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EACCES, errno.EXDEV, errno.EINVAL, errno.EEXIST)


class LocalStorage(Storage):
    def __init__(self, root: str) -> None:
        self._move_to(root)

    def _move_to(self, path: str) -> None:
        self.uri = self.path = self.local_root = path

    @property
    def filesystem(self) -> Any:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem()

    @property
    def location(self) -> str:
        return os.path.realpath(self.path).rstrip("/")

    def uri_of(self, path: str) -> str:
        return os.path.join(self.path, relative) if (relative := join(path)) else self.path

    @contextmanager
    def errors(self, operation: str, path: str) -> Iterator[None]:
        """Turns the system's errors into `StorageError`."""
        try:
            yield
        except (FileNotFoundError, FileExistsError, StorageError):
            raise
        except OSError as error:
            raise StorageError(operation, self.uri_of(path), kind_of_os_error(error), str(error)) from error

    def open(self, path: str) -> IO[bytes]:
        with self.errors("read", path):
            try:
                return open(self.uri_of(path), "rb")
            except NotADirectoryError:
                raise not_found(self.uri_of(path)) from None

    @contextmanager
    def _staged(self, path: str, exclusive: bool = False) -> Iterator[IO[bytes]]:
        """A file that gets its name only once it is whole."""
        target = self.uri_of(path)
        folder = os.path.dirname(target)
        partial = os.path.join(folder, PARTIAL_PREFIX + os.urandom(6).hex())
        with self.errors("write", path):
            if not os.path.isdir(folder):
                _make_folders(folder)
            try:
                with open(partial, "xb") as stream:
                    yield stream
                (_link if exclusive else os.replace)(partial, target)
            finally:
                with suppress(OSError):
                    os.unlink(partial)

    def write(self, path: str, data: bytes) -> None:
        with self._staged(path) as stream:
            stream.write(data)

    def overwrite(self, path: str, data: bytes) -> None:
        """Writes over a file of the same size. That needs no free space, but a reader may see a mix."""
        with self.errors("write", path), open(self.uri_of(path), "r+b") as stream:
            stream.write(data)

    def create(self, path: str, data: bytes) -> None:
        with self._staged(path, exclusive=True) as stream:
            stream.write(data)

    def put(self, source: Opener, path: str) -> Digest:
        with source() as reader, self._staged(path) as stream:
            return Digest().pump(reader, stream.write)

    def exists(self, path: str) -> bool:
        with self.errors("read", path):
            try:
                os.stat(self.uri_of(path))
            except (FileNotFoundError, NotADirectoryError):
                return False
        return True

    def _children(self, prefix: str) -> builtins.list[tuple[str, os.stat_result]]:
        found = []
        with self.errors("list", prefix), suppress(FileNotFoundError, NotADirectoryError):
            folder = self.uri_of(prefix)
            for name in os.listdir(folder):
                if not name.startswith(PARTIAL_PREFIX):
                    with suppress(FileNotFoundError):  # Removed meanwhile, or a link to nothing.
                        found.append((name, os.stat(os.path.join(folder, name))))
        return found

    def _walk(self, prefix: str, above: tuple[Any, ...] = ()) -> Iterator[tuple[str, os.stat_result | None]]:
        """Files with their status, and empty folders with None. Follows links, but not in a circle."""
        children = self._children(prefix)
        if above and not children:
            yield prefix, None
        if not above and children:
            root = os.stat(self.uri_of(prefix))
            above = ((root.st_dev, root.st_ino),)
        for name, status in children:
            path, identity = f"{prefix}/{name}" if prefix else name, (status.st_dev, status.st_ino)
            if stat.S_ISREG(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and identity not in above:
                yield from self._walk(path, (*above, identity))

    def list(self, prefix: str = "") -> Iterator[Entry]:
        return (Entry(path, it.st_size, it.st_mtime) for path, it in self._walk(join(prefix)) if it)

    def folders(self, prefix: str = "") -> builtins.list[str]:
        return sorted(name for name, status in self._children(prefix) if stat.S_ISDIR(status.st_mode))

    def empty_folders(self, prefix: str = "") -> builtins.list[str]:
        return [path for path, status in self._walk(join(prefix)) if status is None]

    def make_folder(self, path: str) -> None:
        with self.errors("write", path):
            _make_folders(self.uri_of(path))

    def make_durable(self, prefix: str) -> None:
        paths = {entry.path for entry in self.list(prefix)}
        paths |= {os.path.dirname(path) for path in (*paths, join(prefix))}
        for path in paths:
            with self.errors("sync", path), suppress(FileNotFoundError):
                sync_path(self.uri_of(path))

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with self.errors("delete", path), suppress(FileNotFoundError):
                os.unlink(self.uri_of(path))

    def remove_folder(self, prefix: str) -> None:
        import shutil

        folder = self.uri_of(prefix)
        with self.errors("delete", prefix):
            while os.path.lexists(folder):
                with suppress(FileNotFoundError):  # Another rank removes the same folder.
                    is_folder = stat.S_ISDIR(os.lstat(folder).st_mode)
                    shutil.rmtree(folder) if is_folder else os.unlink(folder)

    def probe(self) -> builtins.list[str]:
        name = f"{PARTIAL_PREFIX}{os.urandom(6).hex()}"
        try:
            _make_folders(self.path)
            try:
                _try_operations(self.uri_of(name), self.uri)
            except BaseException:
                with suppress(OSError):
                    os.unlink(self.uri_of(name))
                raise
            disk = os.statvfs(self.path)
        except StorageError:
            raise
        except OSError as error:
            raise StorageError("write to", self.uri, kind_of_os_error(error), str(error)) from error
        warnings = self._probe_removal(name)
        free = disk.f_bavail * disk.f_frsize
        if disk.f_blocks and free < LOW_SPACE_BYTES:
            warnings.append(f"Only {format_bytes(free)} are free at {self.uri}. A full disk ends the run.")
        return warnings


def _try_operations(file: str, uri: str) -> None:
    """A mounted bucket may take new files and nothing else."""
    other, data, step = f"{file}-new", bytes(8192), None
    try:
        with open(file, "xb"), open(other, "xb") as stream:
            stream.write(data)
        step = "rename a file over another"
        os.replace(other, file)
        step = "append to a file"
        descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, b"1")
            sync_descriptor(descriptor)
            os.write(descriptor, b"1")  # Some mounts finish a file at its first sync.
        finally:
            os.close(descriptor)
        step = "read a file back"
        with open(file, "rb") as stream:
            if stream.read() != data + b"11":
                raise OSError(errno.ENOTSUP, "it differs after a rename and an append")
        step = "list a folder"
        with os.scandir(os.path.dirname(file)) as entries:
            next(entries, None)
    except OSError as error:
        with suppress(OSError):
            os.unlink(other)
        if step and error.errno in _REFUSALS:
            raise StorageError(
                "keep a run at", uri, "unsupported", f"it can't {step}: {error.strerror}"
            ) from error
        raise


def sync_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some mounts have no sync.
            raise


def sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def _make_folders(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except FileExistsError as error:
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None


def _link(partial: str, target: str) -> None:
    try:
        os.link(partial, target)
    except FileExistsError:
        if not os.path.samefile(partial, target):  # NFS may repeat a request that had succeeded.
            raise
    except OSError:  # No hard links on this disk: claim the name, then fill it.
        open(target, "xb").close()
        os.replace(partial, target)

"""A folder on a pyarrow or fsspec filesystem that the user brought."""

from __future__ import annotations

import builtins
import io
import os
import pickle
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from pyarrow import fs as arrow

from trialhead._storage.address import Address
from trialhead._storage.base import Digest, Entry, Opener, Storage, join
from trialhead._storage.errors import StorageError, already_exists, not_found
from trialhead._storage.local import PARTIAL_PREFIX, LocalStorage
from trialhead._storage.retry import RequestError, kind_of_error, with_retries

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs")  # Their writes are atomic, and a move is a copy.
FIRST_CONTACT_S = 3.0

_T = TypeVar("_T")


def storage_on(filesystem: Any, path: str) -> Storage:
    if type(filesystem) is arrow.LocalFileSystem:
        return LocalStorage(os.path.abspath(os.path.expanduser(path.removeprefix("file://"))))
    if not isinstance(filesystem, arrow.FileSystem):
        if not any(base.__module__.startswith("fsspec.") for base in type(filesystem).__mro__):
            raise TypeError(
                f"The filesystem is a {type(filesystem).__qualname__}. Give a pyarrow.fs.FileSystem or an "
                "fsspec filesystem, or none."
            )
        filesystem = arrow.PyFileSystem(arrow.FSSpecHandler(filesystem))
    scheme, is_uri, rest = path.partition("://")
    if is_uri and ("?" in rest or "@" in rest.partition("/")[0]):
        raise ValueError(
            f"The {scheme}:// URI has settings or credentials, and a filesystem was given too. "
            "Set them on the filesystem, and give only bucket/prefix as the path."
        )
    path = rest if is_uri else path
    return FilesystemStorage(filesystem, posixpath.normpath(path) if path else "")


def arrow_filesystem(address: Address) -> Any:
    """What `Checkpoint.filesystem` gives for a URI. trialhead itself doesn't use it."""
    if address.provider == "s3":
        from trialhead._storage.aws import AwsSettings

        aws = AwsSettings(address)
        settings: dict[str, Any] = dict(zip(("access_key", "secret_key"), address.keys or (), strict=False))
        if aws.ca_file:
            settings["tls_ca_file_path"] = aws.ca_file
        if not aws.endpoint:
            aws.find_region(address.bucket)
        region = aws.region or "us-east-1"
        return arrow.S3FileSystem(
            anonymous=address.anonymous, region=region, endpoint_override=aws.endpoint, **settings
        )
    if address.provider == "gcs":
        scheme, _, host = (address.endpoint or "").partition("://")
        return arrow.GcsFileSystem(
            anonymous=address.anonymous, scheme=scheme or None, endpoint_override=host or None
        )
    if address.anonymous:  # Without a key, pyarrow would go looking for a managed identity.
        raise ValueError(
            f"pyarrow has no anonymous filesystem for {address.uri('')}. Read the checkpoint with "
            "as_directory() or to_directory()."
        )
    from trialhead._storage.azure import AzureSettings

    azure = AzureSettings(address)
    settings = {"sas_token": "?" + azure.sas.lstrip("?")} if azure.sas else {"account_key": azure.key}
    if azure.endpoint:  # pyarrow adds the account: before an authority that begins with a dot, or as a path.
        url = urlsplit(azure.endpoint)
        authority = url.netloc.removeprefix(f"{azure.account}.")
        authority = authority if authority == url.netloc else f".{authority}"
        settings.update(
            blob_storage_authority=authority, dfs_storage_authority=authority.replace(".blob.", ".dfs.")
        )
        settings.update(blob_storage_scheme=url.scheme, dfs_storage_scheme=url.scheme)
    return arrow.AzureFileSystem(azure.account, **settings)


class _ArrowFile(io.RawIOBase):
    """pyarrow's files can't read lines."""

    def __init__(self, file: Any, guard: Callable[[Callable[[], Any]], Any]) -> None:
        self._file, self._guard = file, guard
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._file.size() if whence == io.SEEK_END else whence * self._position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._file.size() - self._position)
        data = self._guard(lambda: self._file.read_at(wanted, self._position)) if wanted > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


class FilesystemStorage(Storage):
    transfers = 8
    has_put_if_absent = False

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._patience_s: float | None = None
        self._base = ""
        while isinstance(filesystem, arrow.SubTreeFileSystem):
            self._base, filesystem = filesystem.base_path + self._base, filesystem.base_fs
        protocol = getattr(getattr(getattr(filesystem, "handler", None), "fs", None), "protocol", None)
        protocol = protocol or filesystem.type_name
        self._protocol: str = protocol if isinstance(protocol, str) else protocol[0]
        self._move_to(path)

    def _move_to(self, path: str) -> None:
        self.path = path
        self.uri = f"{self._protocol}://{self.location}" if self._protocol in OBJECT_STORES else path

    def __copy__(self) -> FilesystemStorage:
        twin = object.__new__(FilesystemStorage)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # Its class may be defined in the user's script.

        try:
            return {**super().__getstate__(), "_filesystem": cloudpickle.dumps(self._filesystem)}
        except Exception as error:
            raise TypeError(
                f"The filesystem of {self.uri} can't be pickled ({error}), and workers need it. "
                "Define its class in a module of its own, and have it open connections on first use."
            ) from error

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _filesystem=pickle.loads(state["_filesystem"]))

    def child(self, name: str) -> Storage:
        return self._at(self._full(name))

    @property
    def filesystem(self) -> Any:
        return self._filesystem

    @property
    def kind(self) -> str:
        return str(self._filesystem.type_name)

    @property
    def location(self) -> str:
        return (self._base + self.path).rstrip("/")

    def _full(self, path: str) -> str:
        return posixpath.join(self.path, join(path)) if join(path) else self.path

    def _ask(self, operation: str, path: str, request: Callable[[], _T]) -> _T:
        def classified() -> _T:
            try:
                return request()
            except StorageError:
                raise
            except Exception as error:
                if isinstance(error, FileNotFoundError) and (operation != "write" or error.filename):
                    raise error if error.filename else not_found(self.uri_of(path)) from None
                text = f"{type(error).__name__}: {error}"
                kind = kind_of_error(error, text.replace(self._full(path), "").replace(self.path, ""))
                raise RequestError(kind, text) from error

        return with_retries(self, operation, path, classified, self._patience_s)

    def open(self, path: str) -> IO[bytes]:
        file = self._ask("read", path, lambda: self._filesystem.open_input_file(self._full(path)))
        return io.BufferedReader(_ArrowFile(file, lambda read: self._ask("read", path, read)), 1 << 20)

    def create(self, path: str, data: bytes) -> None:
        if self.exists(path):
            raise already_exists(self.uri_of(path))
        self.write(path, data)

    def put(self, source: Opener, path: str) -> Digest:
        target = self._full(path)
        folder, name = posixpath.split(target)

        def send(to: str) -> Digest:
            with source() as reader, self._filesystem.open_output_stream(to, compression=None) as stream:
                return Digest().pump(reader, stream.write)

        def request() -> Digest:
            if self._protocol in OBJECT_STORES:
                return send(target)
            if folder:
                self._filesystem.create_dir(folder)
            partial = posixpath.join(folder, f"{PARTIAL_PREFIX}{os.urandom(6).hex()}-{name[-100:]}")
            try:
                digest = send(partial)
                self._filesystem.move(partial, target)
            except BaseException as error:
                with suppress(Exception):
                    self._filesystem.delete_file(partial)
                if not isinstance(error, Exception) or kind_of_error(error, "") != "unsupported":
                    raise
                return send(target)
            return digest

        return self._ask("write", path, request)

    def exists(self, path: str) -> bool:
        info = self._ask("read", path, lambda: self._filesystem.get_file_info([self._full(path)])[0])
        return bool(info.type != arrow.FileType.NotFound)

    def _infos(self, prefix: str, recursive: bool) -> builtins.list[tuple[str, Any]]:
        folder = self._full(prefix)
        selector = arrow.FileSelector(folder, allow_not_found=True, recursive=recursive)
        infos = self._ask("list", prefix, lambda: self._filesystem.get_file_info(selector))
        handler = getattr(self._filesystem, "handler", None)
        if isinstance(handler, arrow.FSSpecHandler):  # It lists paths in its own normal form.
            folder = handler.fs._strip_protocol(folder)
        start = len(folder.strip("/"))
        return [
            (join(prefix, inner), info)
            for info in infos
            if (inner := info.path.lstrip("/")[start:].strip("/"))
            and not info.base_name.startswith(PARTIAL_PREFIX)
        ]

    def list(self, prefix: str = "") -> Iterator[Entry]:
        return (
            Entry(path, info.size, (info.mtime_ns or 0) / 1e9)
            for path, info in self._infos(prefix, True)
            if info.type == arrow.FileType.File
        )

    def folders(self, prefix: str = "") -> builtins.list[str]:
        infos = self._infos(prefix, False)
        return sorted(
            posixpath.basename(path) for path, info in infos if info.type == arrow.FileType.Directory
        )

    def empty_folders(self, prefix: str = "") -> builtins.list[str]:
        infos = self._infos(prefix, True)
        parents = {posixpath.dirname(path) for path, _ in infos}
        return [path for path, info in infos if info.type == arrow.FileType.Directory and path not in parents]

    def make_folder(self, path: str) -> None:
        if self._protocol not in OBJECT_STORES:
            self._ask("write", path, lambda: self._filesystem.create_dir(self._full(path)))

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._delete(self._filesystem.delete_file, path)

    def remove_folder(self, prefix: str) -> None:
        if self.exists(prefix):
            self._delete(self._filesystem.delete_dir, prefix)

    def _delete(self, delete: Callable[[str], None], path: str) -> None:
        with suppress(FileNotFoundError):
            self._ask("delete", path, lambda: delete(self._full(path)))

    def probe(self) -> builtins.list[str]:
        self.__getstate__()  # Workers will need a copy.
        hasty = FilesystemStorage(self._filesystem, self.path)
        hasty._patience_s, hasty.on_retry = FIRST_CONTACT_S, self.on_retry
        name = f".trialhead-probe-{os.urandom(6).hex()}"
        try:
            hasty.write(name, b"1")
            hasty._probe_contents(name)
        except FileNotFoundError as error:
            raise StorageError("write to", self.uri, "other", str(error)) from None
        except StorageError as error:
            with suppress(StorageError):
                if error.kind != "unavailable":
                    hasty.remove([name])
            kind = "other" if error.kind == "endpoint" else error.kind
            raise StorageError("write to", self.uri, kind, error.error) from None
        return hasty._probe_removal(name)

"""A prefix in a bucket on S3, Google Cloud Storage or Azure."""

from __future__ import annotations

import builtins
import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypeVar, cast

from trialhead._model.units import format_bytes
from trialhead._storage.address import Address
from trialhead._storage.base import Digest, Entry, Opener, Storage, join, obstore_is_usable
from trialhead._storage.client import Client
from trialhead._storage.errors import StorageError, already_exists, not_found
from trialhead._storage.ranged import RangedFile
from trialhead._storage.redaction import keep_secret
from trialhead._storage.retry import RequestError, with_retries

PART_BYTES = 8 << 20
MAX_PARTS = 10_000
BYTES_IN_FLIGHT = 48 << 20  # For each large file.
LARGE_TRANSFERS = 2  # At once, in one process.
SINGLE_PUT_BYTES = 5 << 20
MAX_COPY_BYTES = 4 << 30  # S3 copies at most 5 GB in one request.
DELETE_BATCH = 1000
FIRST_CONTACT_S = 1.0

_T = TypeVar("_T")


class _Link:
    """What one process keeps for one address."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: Client | None = None
        self._lock = threading.Lock()
        self.large_transfers = threading.Semaphore(LARGE_TRANSFERS)
        self.has_answered = False
        self.filesystem: Any = None

    @property
    def client(self) -> Client:
        with self._lock:
            if self._client is None and obstore_is_usable():
                self._client = Client(self._address)
            elif self._client is None:
                from trialhead._storage.delegate import DelegatedClient

                self._client = cast(Client, DelegatedClient(self._address))
            return self._client


# A forked child keeps its parent's entries, since dropping one would reach into obstore's dead threads.
_links: dict[tuple[Any, ...], _Link] = {}


class BucketStorage(Storage):
    transfers = 16

    def __init__(self, address: Address, key: str) -> None:
        self._address = address
        self._answered = [False]  # Shared with children, and sent along to workers.
        self._conditional: list[bool | None] = [None]  # Likewise: whether put-if-absent works, once known.
        self._move_to(join(address.bucket, key))

    def _move_to(self, path: str) -> None:
        self.path, self._prefix = path, path.partition("/")[2]
        self.uri = self._address.uri(self._prefix)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_conditional": [None], **state})
        keep_secret(*(self._address.keys or ())[1:])

    @property
    def _link(self) -> _Link:
        cloud = tuple(
            (it, os.environ[it]) for it in os.environ if it.startswith(("AWS_", "GOOGLE_", "AZURE_"))
        )
        key = (os.getpid(), self._address, cloud)
        return _links.get(key) or _links.setdefault(key, _Link(self._address))

    @property
    def filesystem(self) -> Any:
        from trialhead._storage.filesystems import arrow_filesystem

        link = self._link
        link.filesystem = link.filesystem or arrow_filesystem(self._address)
        return link.filesystem

    @property
    def has_put_if_absent(self) -> bool:
        return self._conditional[0] is not False

    def _key(self, path: str) -> str:
        key = join(self._prefix, path)
        if not key.isprintable() and any(
            char < " " or char == "\x7f" or "\ud800" <= char <= "\udfff" for char in key
        ):
            raise ValueError(f"An object store can't hold the name {key!r}. Rename it to plain UTF-8 text.")
        return key

    def _ask(self, operation: str, path: str, request: Callable[[Client], _T]) -> _T:
        link = self._link
        if not (self._answered[0] or link.has_answered):
            self._make_contact(link)
        self._answered[0] = link.has_answered = True
        try:
            return with_retries(self, operation, path, lambda: request(link.client))
        except FileNotFoundError as error:
            raise error if error.filename else not_found(self.uri_of(path)) from None
        except FileExistsError:
            raise already_exists(self.uri_of(path)) from None

    def _make_contact(self, link: _Link) -> None:
        """A store that has never answered is more likely misspelt than down, so it gets little patience."""
        quiet = self.child("")
        quiet.on_retry = None
        try:
            with_retries(quiet, "reach", "", lambda: link.client.contact(self._prefix), FIRST_CONTACT_S)
        except StorageError as error:
            is_store = error.kind == "unavailable" and (
                "status code" in error.error or "no token" in error.error
            )
            if error.kind in ("unavailable", "unsupported", "other") and not is_store:
                raise StorageError("reach", self.uri, "endpoint", error.error) from None
            if error.kind != "denied":  # One may be allowed to read and not to list.
                raise

    def open(self, path: str) -> IO[bytes]:
        key = self._key(path)
        raw = RangedFile(
            self.uri_of(path),
            lambda start, end: self._ask("read", path, lambda client: client.get(key, start, end)),
            self._link.large_transfers,
        )
        return io.BufferedReader(raw)

    def create(self, path: str, data: bytes) -> None:
        if self.has_put_if_absent:
            try:
                return self._put_if_absent(path, data)
            except StorageError as error:
                if self._conditional[0] or error.kind not in ("unsupported", "other"):
                    raise
        if self.is_file(path):
            raise already_exists(self.uri_of(path))
        self.write(path, data)
        self._conditional[0] = False  # Only now is it plain that the condition was what it refused.
        return None

    def _put_if_absent(self, path: str, data: bytes) -> None:
        key, tries, conflicts = self._key(path), 0, 0

        def request(client: Client) -> None:
            nonlocal tries, conflicts
            tries += 1
            try:
                client.put(key, data, True)
            except FileExistsError:
                try:
                    found = client.get(key, 0, len(data) + 1)
                except FileNotFoundError:
                    conflicts += 1
                    if conflicts > 2 and not self._conditional[0]:
                        raise RequestError("unsupported", "it refuses every put-if-absent") from None
                    raise RequestError("unavailable", "another write to it was under way") from None
                if tries == 1 or found.data != data:  # Otherwise an earlier try was stored, unanswered.
                    raise

        self._ask("write", path, request)

    def put(self, source: Opener, path: str) -> Digest:
        key = self._key(path)

        def request(client: Client) -> Digest:
            digest = Digest()
            with source() as stream:
                size = stream.seek(0, io.SEEK_END)
                stream.seek(0)
                if size <= SINGLE_PUT_BYTES:
                    client.put(key, digest.add(stream.read()), False)
                    return digest
                part_bytes = max(PART_BYTES, size // (MAX_PARTS - 1) + 1)
                parts = map(digest.add, iter(lambda: stream.read(part_bytes), b""))
                with self._link.large_transfers:
                    client.put_parts(key, part_bytes, max(1, BYTES_IN_FLIGHT // part_bytes), parts)
            return digest

        return self._ask("write", path, request)

    def is_file(self, path: str) -> bool:
        key = self._key(path)
        try:
            self._ask("read", path, lambda client: client.size(key))
        except FileNotFoundError:
            return False
        return True

    def exists(self, path: str) -> bool:
        key = self._key(path)
        if key and self.is_file(path):
            return True
        return bool(self._ask("list", path, lambda client: client.entries(key, True)))

    def _keys_below(self, prefix: str) -> builtins.list[Entry]:
        key = self._key(prefix)
        return self._ask("list", prefix, lambda client: client.entries(key, False))

    def list(self, prefix: str = "") -> Iterator[Entry]:
        entries = self._keys_below(prefix)
        # Other tools mark a folder with an empty object of its name.
        folders = {self._key(prefix)} | {entry.path.rpartition("/")[0] for entry in entries}
        start = len(self._prefix) + bool(self._prefix)
        return (it._replace(path=it.path[start:]) for it in entries if it.size or it.path not in folders)

    def folders(self, prefix: str = "") -> builtins.list[str]:
        key = self._key(prefix)
        return sorted(
            it.rpartition("/")[2] for it in self._ask("list", prefix, lambda client: client.folders(key))
        )

    def copy(self, path: str, to_path: str) -> None:
        key, to_key = self._key(path), self._key(to_path)
        if self._ask("read", path, lambda client: client.size(key)) <= MAX_COPY_BYTES:
            try:
                return self._ask("copy", path, lambda client: client.copy(key, to_key))
            except StorageError as error:
                if error.kind not in ("unsupported", "other"):
                    raise
        return super().copy(path, to_path)

    def remove(self, paths: Iterable[str]) -> None:
        paths = builtins.list(paths)
        for start in range(0, len(paths), DELETE_BATCH):
            self._remove_batch(paths[start : start + DELETE_BATCH])

    def _remove_batch(self, paths: builtins.list[str]) -> None:
        keys = [self._key(path) for path in paths]
        try:
            self._ask("delete", paths[0], lambda client: client.delete(keys))
        except FileNotFoundError:  # Google and Azure stop at one that is already gone.
            for path in paths if len(paths) > 1 else ():
                self._remove_batch([path])

    def probe(self) -> builtins.list[str]:
        name, warnings = f".trialhead-probe-{os.urandom(6).hex()}", []
        self.create(name, b"1")
        try:
            if lack := self._probe_put_if_absent(name):
                warnings.append(
                    f"The store at {self.uri} {lack} put-if-absent. Keeping a second driver out of a run is "
                    "best effort there: it holds if the store lists each file as soon as it is written."
                )
            self._probe_contents(name)
            warnings += self._probe_parts(f"{name}-parts")
        except StorageError as error:
            if error.kind != "unavailable":
                self._probe_removal(name)
            raise
        warnings += self._probe_removal(name, f"{name}-parts")
        return warnings + self._ask("read", "", lambda client: client.rule_warnings(self._prefix))

    def _probe_put_if_absent(self, name: str) -> str | None:
        if not self.has_put_if_absent:
            return "lacks"
        try:
            self._ask("write", name, lambda client: client.put(self._key(name), b"2", True))
        except FileExistsError:
            self._conditional[0] = True
            return None
        self._conditional[0] = False
        return "ignores"

    def _probe_parts(self, name: str) -> builtins.list[str]:
        try:
            self._ask("write", name, lambda client: client.put_one_part(self._key(name)))
        except StorageError as error:
            if error.kind == "unavailable":
                raise
            limit = format_bytes(SINGLE_PUT_BYTES)
            return [
                f"Uploads in parts to {self.uri} fail, so no file over {limit} can be stored: {error.error}"
            ]
        return []

    def removal_clues(self, prefix: str, stored_at: float) -> builtins.list[str]:
        key = self._key(prefix)
        return self._ask("read", prefix, lambda client: client.removal_clues(key, stored_at))

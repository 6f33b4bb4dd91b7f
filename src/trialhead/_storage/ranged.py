"""A stored object as a file, read block by block so that a retry repeats only one block."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trialhead._storage.client import Block
from trialhead._storage.errors import StorageError

BLOCK_BYTES = 4 << 20
BLOCKS_AHEAD = 8


class RangedFile(io.RawIOBase):
    """Reads ahead while it can have one of the `large_transfers`, which bound the memory of all files."""

    def __init__(
        self, uri: str, fetch: Callable[[int, int], Block], large_transfers: threading.Semaphore
    ) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._uri, self._fetch, self._large_transfers = uri, fetch, large_transfers
        self._data, self._size, self._version = fetch(0, BLOCK_BYTES)
        self._index = self._position = 0
        self._ahead: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        index, start = divmod(self._position, BLOCK_BYTES)
        if index != self._index:
            self._data, self._index = self._advance(index), index
        piece = memoryview(self._data)[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _advance(self, index: int) -> bytes:
        if self._pool is None and self._large_transfers.acquire(blocking=False):
            self._pool = ThreadPoolExecutor(BLOCKS_AHEAD, thread_name_prefix="trialhead-download")
        if self._pool is None:
            return self._block(index)
        wanted = range(index, min(index + BLOCKS_AHEAD, -(-self._size // BLOCK_BYTES)))
        self._ahead = {it: self._ahead.get(it) or self._pool.submit(self._block, it) for it in wanted}
        return self._ahead.pop(index).result()

    def _block(self, index: int) -> bytes:
        block = self._fetch(index * BLOCK_BYTES, min((index + 1) * BLOCK_BYTES, self._size))
        if block.version != self._version:
            raise StorageError("read", self._uri, "other", "it was replaced while it was being read")
        return block.data

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None
            self._large_transfers.release()
        super().close()

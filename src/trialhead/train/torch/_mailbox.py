"""Takes messages from rank 0 to the others through the process group's store. Rank 0 never waits to send."""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

_last_sent: dict[tuple[str, int], str] = {}


class Mailbox:
    """A named channel from rank 0 to the others. Each rank's nth mailbox of a name is the same channel."""

    def __init__(self, name: str) -> None:
        self._name = f"trialhead/{name}/{_count(f'trialhead/{name}/opened')}"

    def next_number(self) -> int:
        """Counted in the store, so that a copy of this mailbox never uses a number again."""
        return _count(f"{self._name}/numbers")

    def send(self, rank: int, subject: str, message: Any) -> None:
        key = _last_sent[self._name, rank] = f"{self._name}/{subject}/{rank}"
        _store().set(key, pickle.dumps(message))

    def receive(self, subject: str) -> Any:
        key = f"{self._name}/{subject}/{dist.get_rank()}"
        message = pickle.loads(_store().get(key))
        _store().delete_key(key)
        return message


@contextlib.contextmanager
def waiting_for_readers(rank: int) -> Iterator[None]:
    """Keeps rank 0, and so the store, alive until its messages are read or their readers have ended."""
    store = _store()
    _last_sent.clear()
    try:
        yield
    finally:
        if rank:
            with contextlib.suppress(RuntimeError):  # Rank 0 has ended.
                store.set(f"trialhead/ended/{rank}", b"")
    deadline = time.monotonic() + store.timeout.total_seconds()
    for (_, reader), key in _last_sent.items():
        ended = f"trialhead/ended/{reader}"
        while store.check([key]) and not store.check([ended]) and time.monotonic() < deadline:
            time.sleep(0.01)  # A store can't wait for either of two keys.


def _count(name: str) -> int:
    return int(_store().add(f"{name}/{dist.get_rank()}", 1))


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()

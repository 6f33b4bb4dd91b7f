"""A payload on its way to the nodes. Each node fetches it once, however many workers it starts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import ray

from trialhead._engines.ray.link import NodeLink
from trialhead._worker.frames import pack
from trialhead._worker.payload import Payload

_PIECE = 16 << 20  # So that no step on the way needs another copy of the whole.
_STORED_FROM = 1 << 16
_names = itertools.count()


class Parcel:
    def __init__(self, payload: Payload) -> None:
        self.name = next(_names)
        self._last = ("payload", self.name, payload.modules, payload.sources)
        self._last_stored = ray.put(pack(self._last)) if len(payload.sources) >= _STORED_FROM else None
        self._small: bytes | None = None
        self._stored: list[Any] = []
        if sum(memoryview(chunk).nbytes for chunk in payload.chunks) < _STORED_FROM:
            self._small = b"".join(payload.chunks)
        else:
            self._stored = [ray.put(pack(("piece", piece))) for piece in _pieces(payload)]

    def send(self, link: NodeLink) -> None:
        if self._small is not None:
            link.tell("piece", self._small)
        for frame in self._stored:
            link.tell_stored(frame)
        if self._last_stored is None:
            link.tell(*self._last)
        else:
            link.tell_stored(self._last_stored)


def _pieces(payload: Payload) -> Iterator[bytes]:
    piece = bytearray()
    for whole in payload.chunks:
        chunk = memoryview(whole)
        while chunk.nbytes:
            room = _PIECE - len(piece)
            piece += chunk[:room]
            chunk = chunk[room:]
            if len(piece) == _PIECE:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece)

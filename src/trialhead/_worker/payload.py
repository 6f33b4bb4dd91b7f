"""The user's code and data, serialised once. Each worker maps the arrays rather than copying them."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import mmap
import os
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

from trialhead._worker import preload

_ALIGN = 64
_MAP_FROM = 1 << 14  # Smaller buffers are cheaper to copy than to map.


class Payload:
    """The chunks of one file, the modules worth preloading for it, and the snapshot of the project."""

    def __init__(
        self, chunks: Sequence[bytes | memoryview], modules: Sequence[str], sources: bytes = b""
    ) -> None:
        self.chunks, self.modules, self.sources = chunks, tuple(modules), sources
        self.uses = preload.Uses()  # Only where it was made.

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, ([b"".join(self.chunks)], self.modules, self.sources)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[memoryview]) -> None:
        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _MAP_FROM:
                buffers.append(raw)
            return raw.nbytes < _MAP_FROM

        super().__init__(file, 5, keep_in_band)
        self.uses = preload.Uses()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (types.FunctionType, type, types.ModuleType)):
            self.uses.add(value)
            self.uses.note_origin(value)
        elif isinstance(value, functools._lru_cache_wrapper):  # Pickled by name, like a function.
            self.uses.note_origin(value)
        elif isinstance(value, types.CodeType):
            self.uses.by_value.append(value)
            # cloudpickle drops file names, and tracebacks and debuggers need them, with the lines.
            return _code_with_source, (marshal.dumps(value), linecache.getlines(value.co_filename))
        elif (torch := sys.modules.get("torch")) and type(value) is torch.Tensor and _is_mappable(value):
            return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def _code_with_source(marshalled: bytes, lines: list[str]) -> types.CodeType:
    """The worker may have no such file: it may be a notebook's cell, or on another machine."""
    code: types.CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _is_mappable(tensor: Any) -> bool:
    try:
        return tensor.nbytes >= _MAP_FROM and not tensor.__dict__ and tensor.numpy().flags.c_contiguous
    except (RuntimeError, TypeError):  # On a GPU, sparse, in a graph, or of a type that NumPy lacks.
        return False


def dump(value: Any) -> Payload:
    file = io.BytesIO()
    buffers: list[memoryview] = []
    pickler = _Pickler(file, buffers)
    pickler.dump(value)
    chunks: list[bytes | memoryview] = []
    spans, position = [], 0
    for part in (memoryview(file.getvalue()), *buffers):
        padding = -part.nbytes % _ALIGN
        chunks += [part, bytes(padding)]
        spans.append((position, position + part.nbytes))
        position += part.nbytes + padding
    index = pickle.dumps(spans)
    packed = Payload([*chunks, index, len(index).to_bytes(8, "little")], pickler.uses.modules())
    packed.uses = pickler.uses
    return packed


def uses_of(value: Any) -> preload.Uses:
    pickler = _Pickler(io.BytesIO(), [])
    with contextlib.suppress(Exception):  # Whoever sends it says what can't be pickled.
        pickler.dump(value)
    return pickler.uses


def load(fd: int) -> Any:
    size = os.fstat(fd).st_size
    # A private mapping: pages are shared until a trial writes to them, and no other trial sees that.
    small = size < _MAP_FROM
    file = memoryview(os.pread(fd, size, 0) if small else mmap.mmap(fd, size, access=mmap.ACCESS_COPY))
    spans = pickle.loads(file[-8 - int.from_bytes(file[-8:], "little") : -8])
    body, *buffers = (file[start:end] for start, end in spans)
    return pickle.loads(body, buffers=buffers)

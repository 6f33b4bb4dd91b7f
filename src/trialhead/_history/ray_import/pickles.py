"""Reads Ray's pickles as plain records, so that Ray need not be installed and nothing has to run."""

from __future__ import annotations

import io
import pickle
from typing import Any, ClassVar


class Record:
    """Stands for an instance of a class, or for a function's result, and keeps what the pickle gave it."""

    named: ClassVar[str] = ""  # The module and name of what it stands for.
    reader: ClassVar[RecordReader | None] = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Record:
        if cls.reader and cls.reader.is_done:
            raise RuntimeError(
                f"Code from Ray's pickles uses {cls.named}, which was not loaded. Give that code again, in "
                "Tuner.restore(path, trainable, tune_config=..., run_config=...)."
            )
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __call__(self, *arguments: Any) -> Record:
        return type(self)()

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


class RecordReader(pickle.Unpickler):
    """Every class and function that a pickle names becomes a `Record`. None is imported or called."""

    is_done = False

    def find_class(self, module: str, name: str) -> Any:
        if name == "_make_skeleton_class":  # For a class that was pickled by value.
            return lambda *_: type("Record", (Record,), {})
        return type("Record", (Record,), {"named": f"{module}.{name}", "reader": self})

    @classmethod
    def read(cls, pickled: bytes) -> Any:
        reader = cls(io.BytesIO(pickled))
        try:
            return reader.load()
        finally:
            reader.is_done = True


def record_in(pickled: bytes | str) -> Any:
    """Text is in hexadecimal. None if it can't be read."""
    try:
        return RecordReader.read(bytes.fromhex(pickled) if isinstance(pickled, str) else pickled)
    except Exception:
        return None

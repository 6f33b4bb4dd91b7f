"""Whole-buffer writes. No file stays open, so any number of trials may be paused at once."""

from __future__ import annotations

import os
from collections.abc import Iterable


def write_to(path: str, data: bytes) -> None:
    _write(path, data, os.O_TRUNC)


def append_to(path: str, data: bytes) -> None:
    _write(path, data, os.O_APPEND)


def replace(path: str, lines: Iterable[bytes]) -> None:
    """A reader sees the old contents or the new, never a part. The lines may be read from the old."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".part", "wb") as file:
        file.writelines(lines)
    os.replace(path + ".part", path)


def has_contents(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


def _write(path: str, data: bytes, how: int) -> None:
    flags = os.O_WRONLY | os.O_CREAT | how
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)

"""Local folders, object stores and users' filesystems, behind one small protocol."""

from __future__ import annotations

import os
import re
from typing import Any

from trialhead._storage.base import Digest, Entry, Storage, join, map_in_threads
from trialhead._storage.errors import StorageError
from trialhead._storage.local import LocalStorage
from trialhead._storage.redaction import redact

__all__ = ["Digest", "Entry", "Storage", "StorageError", "join", "map_in_threads", "open_storage", "redact"]


def open_storage(path: str | os.PathLike[str], filesystem: Any = None) -> Storage:
    """The storage at a local path, at a URI, or at a path on a pyarrow or fsspec filesystem.

    Creates nothing and makes no request.
    """
    text = os.fspath(path)
    if isinstance(filesystem, Storage):  # How a simulation brings its own.
        return filesystem._at(text)
    if filesystem is not None:
        from trialhead._storage.filesystems import storage_on

        return storage_on(filesystem, text)
    if text.startswith("file://"):
        from urllib.parse import unquote

        text = unquote(text.removeprefix("file://").removeprefix("localhost"))
    elif re.match(r"[A-Za-z][\w+.-]*://", text):
        from trialhead._storage.address import parse_uri
        from trialhead._storage.bucket import BucketStorage

        return BucketStorage(*parse_uri(text))
    elif re.match(r"(s3|gs|az|abfs):/", text):
        raise ValueError(
            f"{redact(text)} has lost a slash, as happens in pathlib.Path. Give the URI as a str."
        )
    return LocalStorage(os.path.abspath(os.path.expanduser(text)))

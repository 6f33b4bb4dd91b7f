"""What one worker printed: a part of it, or the lines that hold some text."""

from __future__ import annotations

import io
import os
from itertools import accumulate
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import NotFoundError, Query, job_in, number_in
from trialhead._history.logs import EARLIER_PART, PART_BYTES, log_path
from trialhead._model import layout
from trialhead._present.text import output_line
from trialhead._storage import Storage

MAX_BYTES, MAX_LINES = 200_000, 2000
MAX_SEARCHED_BYTES = 4 * PART_BYTES  # More than a worker keeps.


def log(run: FollowedRun, query: Query) -> dict[str, Any]:
    """The last lines before the byte `before`, or else the end. With `find`, the last of those that hold it.

    `offsets` has the byte at which each line begins.
    """
    path = log_path(job_in(run, query).id, int(number_in(query, "rank", 0)))
    wanted = query.get("find", "").lower()
    room = MAX_SEARCHED_BYTES if wanted else max(0, min(MAX_BYTES, int(number_in(query, "bytes", MAX_BYTES))))
    sizes = {part: _size(run.storage, part) for part in (path + EARLIER_PART, path)}
    size = sum(sizes.values())
    end = max(0, min(size, int(number_in(query, "before", size))))
    start = max(0, end - room)
    raw = _read(run.storage, sizes, start, end).removesuffix(b"\n").split(b"\n") if end else []
    lines = list(zip(accumulate((len(line) + 1 for line in raw), initial=start), raw, strict=False))
    whole_lines = lines[1:] if start and len(lines) > 1 else lines
    redact = run.view.objects.secrets.redact_bytes  # An older version stored secrets.
    texts = (
        (offset, output_line(redact(line).decode(errors="replace")))
        for offset, line in (whole_lines if wanted else whole_lines[-MAX_LINES:])
    )
    found = [(offset, text) for offset, text in texts if wanted in text.lower()]
    return {
        "lines": [text[-MAX_BYTES:] for _, text in found[-MAX_LINES:]],
        "offsets": [offset for offset, _ in found[-MAX_LINES:]],
        "found": len(found),
        "end": end,
    }


def _size(storage: Storage, path: str) -> int:
    if not _is_in_logs(storage, path):
        raise NotFoundError("This log leads out of the run's folder of logs, so it is not shown.")
    try:
        with storage.open(path) as stream:
            return stream.seek(0, io.SEEK_END)
    except FileNotFoundError:
        return 0


def _read(storage: Storage, sizes: dict[str, int], start: int, end: int) -> bytes:
    """Those bytes of the parts, as if they were one file."""
    output = b""
    for path, size in sizes.items():
        if (first := max(0, start)) < (last := min(size, end)):
            with storage.open(path) as stream:
                stream.seek(first)
                output += stream.read(last - first)
        start, end = start - size, end - size
    return output


def _is_in_logs(storage: Storage, path: str) -> bool:
    """A run may come from someone else, with a link or a trial id that points at another file."""
    if ".." in path.split("/"):
        return False
    if storage.local_root is None:
        return True
    logs = os.path.join(os.path.realpath(storage.local_root), layout.LOGS)
    return os.path.realpath(storage.uri_of(path)).startswith(logs + os.sep)

"""The end of what one worker printed."""

from __future__ import annotations

import io
import os
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import NotFoundError, Query, job_in, number_in
from trialhead._history.logs import EARLIER_PART, log_path
from trialhead._model import layout
from trialhead._present.text import output_line
from trialhead._storage import Storage

MAX_BYTES = 200_000


def log(run: FollowedRun, query: Query) -> dict[str, Any]:
    path = log_path(job_in(run, query).id, int(number_in(query, "rank", 0)))
    room = max(0, min(MAX_BYTES, int(number_in(query, "bytes", MAX_BYTES))))
    output, left_out = b"", 0
    for part in (path, path + EARLIER_PART):
        if (tail := _tail(run.storage, part, room - len(output))) is None:
            break
        output, left_out = tail[0] + output, left_out + tail[1]
    output = run.view.objects.secrets.redact_bytes(output)  # An older version stored them.
    lines = output.decode(errors="replace").removesuffix("\n").split("\n") if output else []
    whole_lines = lines[1:] if left_out and len(lines) > 1 else lines
    return {"lines": [output_line(line) for line in whole_lines], "left_out": left_out}


def _tail(storage: Storage, path: str, room: int) -> tuple[bytes, int] | None:
    """The last bytes, and how many come before them."""
    if not _is_in_logs(storage, path):
        raise NotFoundError("This log leads out of the run's folder of logs, so it is not shown.")
    try:
        with storage.open(path) as stream:
            start = stream.seek(max(0, stream.seek(0, io.SEEK_END) - room))
            return stream.read(room), start
    except FileNotFoundError:
        return None


def _is_in_logs(storage: Storage, path: str) -> bool:
    """A run may come from someone else, with a link or a trial id that points at another file."""
    if ".." in path.split("/"):
        return False
    if storage.local_root is None:
        return True
    logs = os.path.join(os.path.realpath(storage.local_root), layout.LOGS)
    return os.path.realpath(storage.uri_of(path)).startswith(logs + os.sep)

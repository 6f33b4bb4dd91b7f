"""The limit on open files, of which each worker costs the process that watches it a few."""

from __future__ import annotations

import contextlib
import os
import resource

from trialhead._model.resources import Wait

PER_WORKER = 3  # Its socket and two pipes.
SPARE = 48  # For storage, result files, imports and callbacks.
_AMPLE = 65536


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_AMPLE, 10240):  # macOS allows less than its hard limit says.
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def wait_for(running: int, more: int) -> Wait | None:
    """Holds `more` workers back while those that run have the files that they would need."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not running or limit < 0 or limit - 64 * (running + more) > _AMPLE // 4:
        return None
    # Linux also counts against the limit the four descriptors of each worker that waits to be forked.
    in_use = max(len(os.listdir("/dev/fd")), (PER_WORKER + 1) * running)
    if in_use + (PER_WORKER + 1) * more + SPARE <= limit:
        return None
    return Wait("files", f"room under the limit of {limit} open files")


def advice() -> str:
    return (
        f"This process may have {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} files open, and each worker "
        f"takes {PER_WORKER}. Raise the hard limit (`ulimit -Hn`), run fewer workers at once, or close "
        "files that the script or its callbacks keep open."
    )

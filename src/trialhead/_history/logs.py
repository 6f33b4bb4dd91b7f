"""Where the output of a job's workers is kept, and how it is read back."""

from __future__ import annotations

from trialhead._core.state import Job
from trialhead._history.history import History
from trialhead._model import layout

PART_BYTES = 10_000_000  # A worker keeps its current part and the one before.
EARLIER_PART = ".earlier"


def log_path(job_id: str, rank: int) -> str:
    """Holds stdout and stderr as they arrived, over all attempts."""
    return f"{layout.LOGS}/{job_id}.log" if rank == 0 else f"{layout.LOGS}/{job_id}.rank{rank}.log"


def ranks_of(job: Job) -> range:
    return range(max((max(attempt.workers, default=0) + 1 for attempt in job.attempts), default=0))


def read_log(run: History, job: Job, rank: int) -> bytes:
    path, parts = log_path(job.id, rank), []
    for part in (path, path + EARLIER_PART):
        try:
            parts.append(run.storage.read(part))
        except FileNotFoundError:
            break
    return run.objects.secrets.redact_bytes(b"".join(reversed(parts)))

"""Which runs a batch job has begun, so that the same script goes on with them after a requeue.

Each `fit()` of each start of the job has one small file, `RESTARTS-KEY-NUMBER`. The key stands for what
the call was given, and the number counts equal calls. So several scripts can share a job with no lock.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from trialhead._engines.protocol import EarlierRun
from trialhead._engines.slurm.client import Job

FOLDER_VARIABLE = "TRIALHEAD_SLURM_DIR"
KEPT_S = 90 * 86_400
STALLS_ALLOWED = 1  # A script may spend one whole job on what it then has cached.
UNRECORDED_RESTARTS = 3
_DAY_S = 86_400
_MAX_ITEMS, _MAX_DEPTH, _MAX_TEXT = 100, 6, 1000


class Record(Struct, frozen=True):
    restarts: int
    job_start: float
    run: EarlierRun | None = None
    state: Literal["running", "out of time", "stopped"] = "running"
    progressed: bool = False


def shared_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or "~/.trialhead/slurm").expanduser().absolute()


def prune(folder: Path, kept_s: float) -> None:
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > kept_s:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


class Records:
    """Its methods raise `OSError`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.folder = shared_folder() / "jobs" / f"{job.id}-{_digest(job.origin)}"
        self._path: Path | None = None
        self._own = Record(job.restarts, job.start)

    def claim(self, identity: object) -> EarlierRun | None:
        """Begins this call's record, and returns the run that the same call began in an earlier start."""
        job, key = self._job, _digest(outline(identity, time.time()))
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        records = self._read()
        if not records:
            prune(self.folder.parent, KEPT_S)
        for name, record in list(records.items()):  # Of another job that had this number.
            if record.restarts >= job.restarts and record.job_start != job.start:
                (self.folder / name).unlink(missing_ok=True)
        for number in itertools.count():
            path = self.folder / f"{job.restarts}-{key}-{number}"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        earlier = (records.get(f"{restarts}-{key}-{number}") for restarts in reversed(range(job.restarts)))
        self._path = path
        self.update(run=next((record.run for record in earlier if record and record.run), None))
        return self._own.run

    def update(self, **changes: Any) -> None:
        self._own = replace(self._own, **changes)
        if self._path:
            draft = self._path.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self._own))
            draft.replace(self._path)

    def all(self) -> list[Record]:
        return list(self._read().values())

    def _read(self) -> dict[str, Record]:
        records = {}
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # Another script is writing it.
                records[path.name] = msgspec.json.decode(path.read_bytes(), type=Record)
        return records


def left_behind(records: Sequence[Record], restarts: int) -> list[EarlierRun]:
    """The runs that the start before this one had not finished, and that this one has not gone on with."""
    before = max((it.restarts for it in records if it.restarts < restarts), default=None)
    taken_up = {it.run.run_id for it in records if it.restarts == restarts and it.run}
    runs = (it.run for it in records if it.restarts == before and it.run)
    return [run for run in runs if not run.is_finished and run.run_id not in taken_up]


def why_stalled(records: Sequence[Record], restarts: int) -> str | None:
    """Why a job that has run out of time again is not worth another start."""
    if restarts >= UNRECORDED_RESTARTS and all(it.restarts == restarts for it in records):
        return (
            f"it finds no record of its {restarts} earlier starts, so each begins anew. "
            f"Set {FOLDER_VARIABLE} to a folder that all nodes share"
        )
    stalls = 0
    for start in reversed(range(restarts + 1)):
        own = [it for it in records if it.restarts == start]
        if any(it.progressed for it in own) and not left_behind(records, start):
            break
        stalls += any(it.state == "out of time" for it in own)
    if stalls <= STALLS_ALLOWED:
        return None
    if left := left_behind(records, restarts):
        return (
            f"each start begins a new run, and does not go on with {left[0].name}. Keep the script's "
            "arguments and config the same for each start, or give the run a fixed name"
        )
    return (
        f"it has made no progress in {stalls} starts in a row: no trial ended, and none went on from a "
        "checkpoint to a later one. Report checkpoints and load them with get_checkpoint(), or raise --time"
    )


def outline(value: object, now: float) -> str:
    """Equal for what a script builds in the same way each time, even from the clock or a temporary folder."""
    days = (datetime.date.fromtimestamp(now - ago) for ago in (-_DAY_S, 0, _DAY_S))
    dates = "|".join(day.strftime("(%Y|%y)[-_./]?%m[-_./]?%d") for day in days)
    varying = re.compile(
        rf"(?<!\d)(({dates})([-_./:T ]?\d\d){{0,3}}(\.\d+)?|(?P<epoch>\d{{10}})(\.?\d+)?)(?!\d)"
        rf"|(?<={re.escape(os.path.join(tempfile.gettempdir(), 'tmp'))})\w{{8}}"
    )

    def mask(match: re.Match[str]) -> str:
        return match[0] if match["epoch"] and abs(int(match["epoch"]) - now) > _DAY_S else "*"

    return " ".join(varying.sub(mask, word) for word in _words(value, _MAX_DEPTH))


def _words(value: Any, depth: int) -> Iterator[str]:
    if value is None or isinstance(value, (str, int, float, os.PathLike)):
        yield str(value)[:_MAX_TEXT]
        return
    yield str(getattr(value if callable(value) else None, "__name__", type(value).__name__))
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = itertools.chain.from_iterable(value.items())
    elif isinstance(value, (list, tuple)):
        parts = value
    elif type(value).__module__.startswith("trialhead."):  # Such as a domain, or a command.
        parts = getattr(value, "__dict__", {}).values()
    for part in itertools.islice(parts, 2 * _MAX_ITEMS if depth else 0):
        yield from _words(part, depth - 1)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

"""The trials that a run continues: what it takes from each, and their curves."""

from __future__ import annotations

from typing import Any, NamedTuple

from trialhead._checkpoints import verify
from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job, StoredCheckpoint
from trialhead._history.history import History
from trialhead._model.values import Opaque, Values


class Origin(NamedTuple):
    """A trial of another run, and the checkpoint to go on from."""

    run: History
    job: Job
    checkpoint: StoredCheckpoint

    def __str__(self) -> str:
        return _name(self.run, self.job)


class Point(NamedTuple):
    """One report of a parent, or of that one's parents."""

    iteration: int
    total_s: float
    result: Values  # Flat. Only numbers and text.

    def metrics(self) -> Values:
        """Without the keys that Tune fills in."""
        return {key: it for key, it in self.result.items() if key.partition("/")[0] not in FILLED_IN_KEYS}


def origin_of(run: History, job: Job) -> Origin:
    """With its latest checkpoint, which must be whole."""
    listed = f"`trialhead checkpoints {run.address}` says what became of each."
    if not job.checkpoints:
        gone = [it for it in run.checkpoints_of(job) if it.committed_at is not None]
        why = f"Its last is gone: {gone[-1].reason}." if gone else "It saved none."
        fix = "Leave it out" if gone else "Report one with tune.report(metrics, checkpoint=...)"
        raise ValueError(
            f"There is no checkpoint of {_name(run, job)} to continue from. {why} {fix}, or train it from "
            "the start with param_space=result.config."
        )
    latest = run.every_checkpoint[job.checkpoints[-1]]
    if fault := verify(run.storage, latest.path, latest.files):
        raise ValueError(
            f"The latest checkpoint of {_name(run, job)}, {latest.path}, is {fault[0]}: {fault[1]}. Leave "
            f"that trial out. {listed if run.written_by == 'trialhead' else ''}".rstrip()
        )
    return Origin(run, job, latest)


def _name(run: History, job: Job) -> str:
    return run.address if run.kind == "train" else f"trial {job.id} of {run.address}"


def curve_before(run: History, job: Job) -> list[Point]:
    """What its parents reported, up to the checkpoint that it began from. None of it is in `run.rows`."""
    if job.parent is None:
        return []
    points: list[Any] = run.objects.numbers_of(Opaque("", digest=job.parent.curve)) or []
    return [Point(*point) for point in points]

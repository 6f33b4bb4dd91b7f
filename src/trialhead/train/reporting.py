"""`train.report`, and the checkpoints that a worker can ask for."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from trialhead._checkpoints import (
    Checkpoint,
    checkpoint_at,
    list_stored,
    merge_manifests,
    relative_path,
    remove_source,
)
from trialhead._checkpoints.checkpoint import storage_of
from trialhead._checkpoints.claims import Peers
from trialhead._checkpoints.transfer import restore_overwritten
from trialhead._model.checks import check_folder_name, check_type
from trialhead._model.messages import Ask, Offer
from trialhead._model.specs import StoredFile
from trialhead._worker.session import Session, Store
from trialhead.train._run.program import CheckpointsQuery, TrainProgram, active_session
from trialhead.train.validation import (
    CheckpointConsistencyMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
    ValidationTaskConfig,
)

UploadFunction = Callable[[Checkpoint, str], Checkpoint]


class CheckpointUploadMode(enum.Enum):
    """SYNC copies a checkpoint before `report` returns, ASYNC on a thread, and NO_UPLOAD not at all."""

    SYNC = "SYNC"
    ASYNC = "ASYNC"
    NO_UPLOAD = "NO_UPLOAD"


def report(
    metrics: Mapping[str, Any] | None,
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: UploadFunction | None = None,
    validation: bool | ValidationTaskConfig = False,
) -> None:
    """Records every rank's metrics, and merges their files into one checkpoint. All ranks must call it.

    Where ranks save different files under one name, all are kept: see `Checkpoint`.

    Args:
        metrics: Numbers or other values by name. Nothing is averaged: `result.metrics` is rank 0's.
        checkpoint: This rank's files, or None if it has none to save.
        checkpoint_dir_name: The folder in the run. A checkpoint that has the name already is moved aside.
        checkpoint_upload_mode: ASYNC copies in the background. NO_UPLOAD registers a folder of the run.
        delete_local_checkpoint_after_upload: On by default for ASYNC. Never touches anything in the run.
        checkpoint_upload_fn: Takes the checkpoint and a name, stores it in the run, and returns that copy.
        validation: Runs the trainer's `ValidationConfig` on this checkpoint.

    Example:
        >>> import pathlib, tempfile
        >>> def loop():
        ...     with tempfile.TemporaryDirectory() as folder:
        ...         pathlib.Path(folder, "weights.txt").write_text("0.1")
        ...         train.report({"loss": 0.5}, train.Checkpoint.from_directory(folder))
        >>> result = train.DataParallelTrainer(loop).fit()
        >>> pathlib.Path(result.checkpoint.path, "weights.txt").read_text()
        '0.1'
    """
    session = active_session("report")
    metrics = {} if metrics is None else metrics
    mode, delete = CheckpointUploadMode(checkpoint_upload_mode), delete_local_checkpoint_after_upload
    if not isinstance(session.program, TrainProgram):
        plain = mode is CheckpointUploadMode.SYNC and not (checkpoint_upload_fn or validation or delete)
        if session.program.is_trial and (checkpoint_dir_name or not plain):
            raise ValueError(
                "In a Tune trial, train.report takes only metrics and a checkpoint. Drop the rest."
            )
        session.program.report(session, metrics, checkpoint)
        return
    name = checkpoint_dir_name and check_folder_name("checkpoint_dir_name", checkpoint_dir_name)
    taken = ("work", "validation") if session.program.validates else ("work",)
    if name and (top := name.partition("/")[0]) in taken:
        raise ValueError(f"checkpoint_dir_name is {name!r}, and workers run in {top}/. Use another name.")
    if checkpoint_upload_fn is not None and not callable(checkpoint_upload_fn):
        raise TypeError(f"checkpoint_upload_fn is {checkpoint_upload_fn!r}. Give a function.")
    task = _validation_task(session.program, validation, checkpoint)
    if checkpoint is None:
        session.report(metrics, folder_name=name)
        return
    store: Store = session.copy_of(checkpoint)
    in_run = relative_path(checkpoint, session.storage)
    in_place = mode is CheckpointUploadMode.NO_UPLOAD or (
        in_run == name and name and not checkpoint_upload_fn
    )
    if mode is CheckpointUploadMode.NO_UPLOAD and checkpoint_upload_fn:
        raise ValueError("checkpoint_upload_fn would never be called under NO_UPLOAD. Use SYNC or ASYNC.")
    if in_place:
        path = _inside_run(session, checkpoint, "With NO_UPLOAD the checkpoint")
        store = partial(_register, session, path, True)
    elif checkpoint_upload_fn:
        store = partial(_upload_with, session, checkpoint_upload_fn, checkpoint)
    elif mode is CheckpointUploadMode.ASYNC:
        store = _unless_removed_meanwhile(store, checkpoint)
    remove = None
    # In the run, only the workers' own folder holds anything but checkpoints, such as `get_checkpoint()`.
    theirs = not in_place and (in_run is None or in_run.startswith("work/"))
    if theirs and (mode is CheckpointUploadMode.ASYNC if delete is None else delete):
        remove = partial(remove_source, checkpoint, session.storage)
    offer = Offer(mode is CheckpointUploadMode.ASYNC, bool(in_place or checkpoint_upload_fn), task)
    session.report(metrics, store, offer, name, remove)


def get_checkpoint() -> Checkpoint | None:
    """The run's latest checkpoint, counting those of this attempt."""
    session = active_session("get_checkpoint")
    checkpoint: Checkpoint | None = session.program.checkpoint(session, Checkpoint)
    return checkpoint


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """Returns the checkpoints that are kept, oldest first.

    Args:
        consistency_mode: COMMITTED waits for their uploads, and VALIDATED for their validations too.
        timeout_s: After this long, it returns them as they stand.
    """
    session = active_session("get_all_reported_checkpoints")
    validated = CheckpointConsistencyMode(consistency_mode) is CheckpointConsistencyMode.VALIDATED
    left = session.wait_for_uploads(None if timeout_s is None or timeout_s < 0 else timeout_s)
    answer = session.link.call(Ask(CheckpointsQuery(validated, left)))
    if isinstance(answer, Exception):
        raise answer
    return [
        ReportedCheckpoint(checkpoint_at(session.storage, path), metrics, ReportedCheckpointStatus(status))
        for path, metrics, status in answer
    ]


def _validation_task(program: TrainProgram, validation: Any, checkpoint: Checkpoint | None) -> Any:
    if validation is False or validation is None:
        return None
    check_type("validation", validation, (bool, ValidationTaskConfig), "True or a ValidationTaskConfig")
    if checkpoint is None or not program.validates:
        missing = "a checkpoint in this report" if checkpoint is None else "the trainer's validation_config"
        raise ValueError(f"validation needs {missing}. Give that, or drop validation.")
    task = ValidationTaskConfig() if validation is True else validation
    return {"fn_kwargs": dict(task.fn_kwargs or {}), "timeout_s": task.timeout_s}


def _inside_run(session: Session, checkpoint: Any, what: str) -> str:
    path = relative_path(checkpoint, session.storage) if isinstance(checkpoint, Checkpoint) else None
    if not path or path.partition("/")[0] == "work":
        raise ValueError(
            f"{what} must be a Checkpoint in a folder of its own under {session.storage.uri}, outside the "
            f"workers' folder work/, and is {checkpoint!r}. To get such a path, call "
            "get_context().get_storage().build_checkpoint_path_from_name(name)."
        )
    return check_folder_name("The checkpoint's folder", path)


def _unless_removed_meanwhile(store: Store, checkpoint: Checkpoint) -> Store:
    """Makes `store` fail if the folder loses files during a background copy, rather than store a part."""
    root = storage_of(checkpoint).local_root
    if root is None or not os.path.isdir(root):
        return store
    entries = [os.path.join(root, entry.path) for entry in storage_of(checkpoint).list()]

    def checked(path: str, peers: Peers | None) -> tuple[tuple[StoredFile, ...], str | None]:
        try:
            return store(path, peers)
        finally:
            if not all(map(os.path.lexists, [root, *entries])):
                raise FileNotFoundError(
                    f"{root} was removed, or lost files, before its ASYNC upload was done. Save to a folder "
                    "from tempfile.mkdtemp(), not in a `with` block: it is deleted after the upload."
                ) from None

    return checked


def _register(
    session: Session, path: str, complete: bool, planned: str, peers: Peers | None = None
) -> tuple[tuple[StoredFile, ...], str]:
    files = list_stored(session.storage, path)
    if complete and not files and not session.storage.exists(path):
        raise FileNotFoundError(
            f"The checkpoint is said to be stored at {session.storage.uri}/{path}, and nothing is there. "
            "Write its files first."
        )
    return files, path


def _upload_with(
    session: Session, upload: UploadFunction, checkpoint: Checkpoint, planned: str, peers: Peers | None
) -> tuple[tuple[StoredFile, ...], str]:
    stored = _inside_run(session, upload(checkpoint, planned), "What checkpoint_upload_fn returns")
    restored, unknown = restore_overwritten(checkpoint, session.storage, stored, peers)
    if unknown:
        message = (
            f"Ranks gave checkpoint_upload_fn different files named {unknown[0]}, and it stored one file of "
            "that name, which is a copy of none. Every rank gets that one. If each needs its own, put the "
            "rank in the name."
        )
        session.note("warning", "rank-files-merged", message)
    # Another rank may be the one that writes the files, and the driver looks again when all are done.
    listed, _ = _register(session, stored, session.launch.ranks.world_size == 1, planned)
    return merge_manifests([listed, restored]), stored

"""What `get_context().get_storage()` returns, in Tune and in Train."""

from __future__ import annotations

from typing import Any

from trialhead._worker.session import Session


class StorageContext:
    def __init__(self, session: Session) -> None:
        self._storage, launch = session.storage, session.launch
        self.experiment_fs_path = self._storage.path
        self.storage_fs_path, _, self.experiment_dir_name = self._storage.path.rpartition("/")
        self.trial_dir_name = launch.folder or None
        self.trial_fs_path = f"{self._storage.path}/{launch.folder}".rstrip("/")
        self.trial_working_directory = session.work_dir

    @property
    def storage_filesystem(self) -> Any:
        return self._storage.filesystem

    def build_checkpoint_path_from_name(self, checkpoint_name: str) -> str:
        return f"{self.trial_fs_path}/{checkpoint_name}"

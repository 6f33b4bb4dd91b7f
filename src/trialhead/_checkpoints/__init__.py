"""Checkpoints: the users' handle, uploads with their manifests, and the one delete."""

from trialhead._checkpoints.checkpoint import Checkpoint, checkpoint_at, relative_path
from trialhead._checkpoints.manifest import list_stored, merge_manifests, verify
from trialhead._checkpoints.removal import remove_source, remove_stored
from trialhead._checkpoints.transfer import copy_stored, upload_checkpoint

__all__ = [
    "Checkpoint",
    "checkpoint_at",
    "copy_stored",
    "list_stored",
    "merge_manifests",
    "relative_path",
    "remove_source",
    "remove_stored",
    "upload_checkpoint",
    "verify",
]

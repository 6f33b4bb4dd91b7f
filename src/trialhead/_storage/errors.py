"""What went wrong with storage, sorted into causes that each have their own fix."""

from __future__ import annotations

import errno
import os
from typing import Any, Literal

from trialhead._model.errors import TrialheadError
from trialhead._storage.redaction import redact

Kind = Literal[
    "credentials",
    "bucket",
    "denied",
    "endpoint",
    "full",
    "not-a-folder",
    "unavailable",
    "not-shared",
    "unsupported",
    "other",
]

_CAUSES: dict[Kind, tuple[str, str]] = {
    "credentials": (
        "credentials are missing, expired or wrong",
        "For S3, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or run `aws sso login`.",
    ),
    "bucket": ("the bucket does not exist", "Check its name and region, or create it."),
    "denied": ("permission is denied", "Get read and write access there, or choose another storage_path."),
    "endpoint": (
        "no object store answers at the endpoint",
        "Check AWS_ENDPOINT_URL, or endpoint_override and scheme in the URI, and that the server is up.",
    ),
    "full": ("the disk is full", "Free some space, or choose another storage_path."),
    "not-a-folder": ("part of the path is a file, not a folder", "Choose another storage_path."),
    "unavailable": (
        "storage stayed unavailable",
        "Restore the run once it is back. TRIALHEAD_STORAGE_RETRY_S sets how long to keep trying.",
    ),
    "not-shared": (
        "the worker cannot see the driver's storage",
        "It must be shared: use an object store, or a folder that every node mounts at the same path.",
    ),
    "unsupported": ("storage lacks an operation that a run needs", "Choose another storage_path."),
    "other": ("storage gave an error", ""),
}
_ENDPOINT_FIX = "Check the account, or endpoint_override and scheme in the URI, and that the server is up."
_FIXES_BY_PLACE: dict[tuple[str, Kind], str] = {
    (
        "gcs",
        "credentials",
    ): "Set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`.",
    ("gcs", "endpoint"): _ENDPOINT_FIX,
    ("azure", "credentials"): "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with "
    "AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or, after `az login`, AZURE_STORAGE_AUTH_MODE=login.",
    ("azure", "endpoint"): _ENDPOINT_FIX,
    ("folder", "unsupported"): "If this is a mounted bucket, give the bucket itself as storage_path: "
    "s3://bucket/prefix, gs://bucket/prefix or az://container/prefix. Otherwise choose another folder.",
}
PROVIDERS = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gcs",
    "gcs": "gcs",
    "az": "azure",
    "abfs": "azure",
    "abfss": "azure",
}
_KIND_OF_ERRNO: dict[int | None, Kind] = {
    errno.ENOSPC: "full",
    errno.EDQUOT: "full",
    errno.EACCES: "denied",
    errno.EPERM: "denied",
    errno.EROFS: "denied",
    errno.ENOTDIR: "not-a-folder",
    errno.ENOSYS: "unsupported",
    errno.ENOTSUP: "unsupported",
}


class StorageError(TrialheadError, OSError):
    """The run's storage can't be used.

    Args:
        operation: What was tried, such as "write".
        uri: Where.
        kind: The kind of cause, such as "credentials" or "full".
        error: The text of the underlying error. Its secrets are removed.
    """

    def __init__(self, operation: str, uri: str, kind: Kind, error: str) -> None:
        super().__init__(operation)
        self.operation, self.uri, self.kind, self.error = operation, uri, kind, redact(error)

    @property
    def cause(self) -> str:
        """The cause, in words."""
        return _CAUSES[self.kind][0]

    @property
    def fix(self) -> str:
        """What to do about it."""
        place = PROVIDERS.get(self.uri.partition("://")[0], "folder")
        return _FIXES_BY_PLACE.get((place, self.kind), _CAUSES[self.kind][1])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.operation, self.uri, self.kind, self.error)

    def __str__(self) -> str:
        return f"Could not {self.operation} {self.uri}: {self.cause} ({self.error}). {self.fix}".rstrip()


def kind_of_os_error(error: OSError) -> Kind:
    return _KIND_OF_ERRNO.get(error.errno, "denied" if isinstance(error, PermissionError) else "other")


def not_found(uri: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)


def already_exists(uri: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), uri)

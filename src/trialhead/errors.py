"""The errors that a program may want to catch. Train's and RL's own are in their packages."""

from trialhead._history.errors import TrialError
from trialhead._journal.errors import JournalDamagedError, LeaseLostError, NewerFormatError, RunBusyError
from trialhead._model.errors import (
    ClusterConnectionError,
    InfeasibleRequestError,
    MissingExtraError,
    NodeStorageError,
    NotARunError,
    PlacementTimeoutError,
    SlurmError,
    StorageNotSharedError,
    TrialheadError,
    WorkerStartError,
)
from trialhead._storage.errors import StorageError

__all__ = [
    "ClusterConnectionError", "InfeasibleRequestError", "JournalDamagedError", "LeaseLostError",
    "MissingExtraError", "NewerFormatError", "NodeStorageError", "NotARunError", "PlacementTimeoutError",
    "RunBusyError", "SlurmError", "StorageError", "StorageNotSharedError", "TrialError", "TrialheadError",
    "WorkerStartError",
]  # fmt: skip

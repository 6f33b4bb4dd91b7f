"""What rules need to know and the journal can't say. `results.facts` gathers it."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from trialhead._core.state import StoredCheckpoint
from trialhead._model.events import RunOutcome
from trialhead._model.specs import Reason


class LostCheckpoint(Struct, frozen=True):
    """Storage no longer holds what was stored, and we did not delete it."""

    checkpoint: StoredCheckpoint
    state: Literal["missing", "damaged"]
    detail: str
    clues: tuple[str, ...] = ()  # The bucket's lifecycle rules and delete markers.


class Facts(Struct, frozen=True, kw_only=True):
    uri: str = ""
    written_by: Literal["trialhead", "Ray"] = "trialhead"
    outcome: RunOutcome | Literal["running", "unknown"] = "running"
    stop_reason: Reason | None = None
    lost: tuple[LostCheckpoint, ...] = ()
    unreadable: tuple[str, ...] = ()  # A sentence for each part of the run that could not be read.
    notices: tuple[str, ...] = ()  # What the reader passed over at no loss.

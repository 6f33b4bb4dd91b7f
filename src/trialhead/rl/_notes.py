"""What a worker tells the user while the run goes on."""

from __future__ import annotations

from typing import Any

from trialhead._model.specs import Severity
from trialhead.train._run.program import active_session


def note(severity: Severity, code: str, message: str, **facts: Any) -> None:
    """Journalled and shown. Every learner knows the same things, so only the first one speaks."""
    session = active_session("report")
    if session.launch.ranks.world_rank == 0:
        session.note(severity, code, message, **facts)

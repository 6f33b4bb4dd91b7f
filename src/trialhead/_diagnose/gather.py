"""Gathers what diagnosis needs beyond the journal's state."""

from __future__ import annotations

from trialhead._diagnose import Facts, LostCheckpoint
from trialhead._history.history import History


def gather(run: History, check_storage: bool = True) -> Facts:
    """Without `check_storage` this does no I/O."""
    lost = []
    if check_storage and run.state.checkpoints and run.written_by == "trialhead":
        from trialhead._history.ledger import check_checkpoints

        for entry in check_checkpoints(run):
            if entry.state == "missing" or entry.state == "damaged":
                lost.append(LostCheckpoint(entry.checkpoint, entry.state, entry.detail, entry.clues))
    return Facts(
        uri=run.address,
        written_by=run.written_by,
        outcome=run.outcome,
        stop_reason=run.stop_reason,
        lost=tuple(lost),
        unreadable=run.unreadable,
        notices=() if run.driver_alive else tuple(run.notices),
    )

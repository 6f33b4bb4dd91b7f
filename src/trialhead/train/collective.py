"""Small collectives that need no framework. Every rank must make the same calls in the same order."""

from __future__ import annotations

import pickle
from typing import TypeVar

import cloudpickle

from trialhead.train._run.program import active_session

__all__ = ["barrier", "broadcast_from_rank_zero"]

_T = TypeVar("_T")


def barrier() -> None:
    """Returns when every rank has called it."""
    active_session("collective.barrier").collective("barrier")


def broadcast_from_rank_zero(data: _T) -> _T:
    """Returns rank 0's `data` on every rank.

    Args:
        data: Anything that can be pickled. What the other ranks pass is ignored.
    """
    session = active_session("collective.broadcast_from_rank_zero")
    is_source = session.launch.ranks.world_rank == 0
    received: _T = pickle.loads(
        session.collective("broadcast", cloudpickle.dumps(data) if is_source else None)
    )
    return received

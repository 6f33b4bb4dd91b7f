"""How many jobs of one shape the run's nodes can hold."""

from __future__ import annotations

from trialhead._core.pool import Pool
from trialhead._core.state import RunState
from trialhead._model.resources import Request

MAX_COUNTED = 1024


def room_for(state: RunState, request: Request) -> int:
    pool, count = Pool(state.nodes), 0
    while count < MAX_COUNTED and (slots := pool.place(request)):
        pool.take(slots)
        count += 1
    return count

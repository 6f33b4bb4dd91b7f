"""Sweeps that ran under one name share a journal. `RUN` is the newest, and `RUN/sweep-1` the first."""

from __future__ import annotations

import re

from trialhead._core import fold
from trialhead._core.state import RunState
from trialhead._journal import is_run, read_journal
from trialhead._model import events as ev
from trialhead._model.layout import sweep_address
from trialhead._model.units import count_of
from trialhead._storage import Storage

_NAME = re.compile(r"sweep-([0-9]{1,9})")


def locate_sweep(storage: Storage) -> tuple[Storage, int | None]:
    """The run's folder, and the sweep's number if the path names one."""
    named = _NAME.fullmatch(storage.path.rpartition("/")[2])
    if named and not is_run(storage) and is_run(storage.parent()):
        return storage.parent(), int(named[1])
    return storage, None


def check_sweep_exists(state: RunState, storage: Storage) -> None:
    if state.only_sweep is not None and state.created is None:
        raise ValueError(
            f"{storage.uri} holds {count_of(len(state.sweeps), 'sweep')}, and no sweep {state.only_sweep}. "
            f"The first is {sweep_address(storage.uri, 1)}."
        )


def read_each_sweep(storage: Storage) -> list[RunState]:
    """Oldest first, in one pass over the journal."""
    states: dict[str, RunState] = {}
    for event in read_journal(storage, tolerant=True):
        if isinstance(event, (ev.RunCreated, ev.SweepRestored)):
            state = states.setdefault(event.run_id, RunState())
        fold.apply(state, event)
    return list(states.values())

"""The end of a run whose driver could not write it down."""

from __future__ import annotations

from trialhead._core.recovery import events_after_a_kill
from trialhead._core.state import RunState
from trialhead._journal import last_word
from trialhead._model import events as ev
from trialhead._storage import Storage


def unwritten_events(state: RunState, storage: Storage) -> list[ev.Event]:
    """Ask only when that driver is gone. If storage failed it, its lease says so."""
    is_silent = state.drivers and state.drivers[-1].stopped is None
    word = last_word(storage, state.drivers[-1].started) if is_silent else None
    return [*events_after_a_kill(state), *filter(None, [word])]

"""Loads a `ResultGrid` that was pickled in format 1. Its classes are gone, so its run is read again."""

from __future__ import annotations

from typing import Any

from trialhead._history.history import History
from trialhead._history.reader import RunReader
from trialhead._storage import Storage


class _Fields:
    def __init__(self, *fields: Any) -> None:
        self.fields = fields


Attempt = Driver = Job = MetricStatistics = Row = RowCursor = RunState = StoredCheckpoint = _Series = _Fields


def _from_state(state: _Fields, storage: Storage) -> History:
    created = state.fields[0]
    run = RunReader(storage, None, trust=True).read_on()
    if run.state.created == created:
        return run
    if created not in run.state.sweeps:
        raise ValueError(f"These results are of a run that was in {storage.uri}, and another is there now.")
    return RunReader(storage, run.state.sweeps.index(created) + 1, trust=True).read_on()

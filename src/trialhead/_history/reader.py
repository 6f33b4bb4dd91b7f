"""Opens a stored run, and follows it while it is written.

Sweeps that ran under one name share a journal. `RUN` is the newest, and `RUN/sweep-1` the first.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from trialhead._core.recovery import events_after_a_kill
from trialhead._core.state import RunState
from trialhead._history import snapshot
from trialhead._history.archive import Archive
from trialhead._history.history import History
from trialhead._journal import is_run, last_word, lease_holder, read_journal
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model.checks import check_type
from trialhead._model.layout import sweep_address
from trialhead._model.lazy import lazy_pattern
from trialhead._model.units import count_of
from trialhead._storage import Storage, open_storage

_SWEEP_NAME = lazy_pattern(r"sweep-([0-9]{1,9})")


def open_run(
    path: str | os.PathLike[str], filesystem: Any = None, tolerant: bool = False, trust: bool = False
) -> History:
    """Reads a run's journal. The run is not changed, and without `trust` nothing is unpickled or imported.

    With `tolerant`, a damaged journal gives the run as it was up to `damage`.
    """
    check_type("trust", trust, bool, "True or False")
    storage, sweep = locate_sweep(open_storage(path, filesystem))
    return RunReader(storage, sweep, tolerant, trust).read_on()


class RunReader:
    """Folds a journal into `run`.

    `observe` is shown each event after it is applied, but for those that a snapshot stands in for. Such a
    reader goes over the whole run again and again, so it pages nothing out.
    """

    def __init__(
        self,
        storage: Storage,
        sweep: int | None,
        tolerant: bool = False,
        trust: bool = False,
        observe: Callable[[ev.Event], None] | None = None,
    ) -> None:
        self._journal, self._observe = read_journal(storage, tolerant), observe
        objects = Objects(storage, self._journal.secrets, trusted=trust, reveals=False)
        self.run = History(RunState(only_sweep=sweep), storage, objects)
        self.assumed_killed = False  # `run` has events that the journal lacks, so it can't be read on.
        if storage.local_root is not None:
            snapshot.load(self.run, storage.local_root, self._journal)

    def read_on(self, alive: bool | None = None) -> History:
        """`alive` says whether the run had a driver just now, if the caller knows."""
        run, state, storage = self.run, self.run.state, self.run.storage
        # Asked before and after, so that a driver which ends or starts meanwhile doesn't seem killed.
        alive = lease_holder(storage) is not None if alive is None else alive
        self._fold(self._journal, run.settle)
        if state.only_sweep is not None and state.created is None:
            raise ValueError(
                f"{storage.uri} holds {count_of(len(state.sweeps), 'sweep')}, and no sweep "
                f"{state.only_sweep}. The first is {sweep_address(storage.uri, 1)}."
            )
        is_silent = not (state.drivers and state.drivers[-1].stopped)
        alive = alive or (is_silent and lease_holder(storage) is not None)
        run.driver_alive = alive and not state.in_other_sweep
        run.notices, run.damage = self._journal.notices, self._journal.damage
        if not run.driver_alive and ((unwritten := unwritten_events(state, storage)) or is_silent):
            self.assumed_killed, in_other_sweep, state.in_other_sweep = True, state.in_other_sweep, False
            self._fold(unwritten, lambda: None)
            state.in_other_sweep = in_other_sweep
        return run

    def _fold(self, events: Iterable[ev.Event], settle: Callable[[], None]) -> None:
        for event in events:
            self.run.apply(event)
            if self._observe:
                self._observe(event)
            else:
                settle()


def unwritten_events(state: RunState, storage: Storage) -> list[ev.Event]:
    """The end that a driver which is gone could not write down. If storage failed it, its lease says so."""
    is_silent = state.drivers and state.drivers[-1].stopped is None
    word = last_word(storage, state.drivers[-1].started) if is_silent else None
    return [*events_after_a_kill(state), *filter(None, [word])]


def locate_sweep(storage: Storage) -> tuple[Storage, int | None]:
    """The run's folder, and the sweep's number if the path names one."""
    named = _SWEEP_NAME.fullmatch(storage.path.rpartition("/")[2])
    if named and not is_run(storage) and is_run(storage.parent()):
        return storage.parent(), int(named[1])
    return storage, None


def read_each_sweep(storage: Storage) -> list[Archive]:
    """Oldest first, in one pass over the journal."""
    sweeps: dict[str, Archive] = {}
    for event in read_journal(storage, tolerant=True):
        if isinstance(event, (ev.RunCreated, ev.SweepRestored)):
            sweep = sweeps.setdefault(event.run_id, Archive(RunState()))
        sweep.fold([event])
    return list(sweeps.values())

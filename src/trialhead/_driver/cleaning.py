"""Frees checkpoint space: under a run's cap, and at a user's request, whether the run is live or not."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from trialhead._core.cleaning import Cleaning, Holdings, Rule, plan_cleaning, size_of
from trialhead._core.retention import Deletion, is_over
from trialhead._core.state import RunState, StoredCheckpoint
from trialhead._driver.background import Background
from trialhead._history import History
from trialhead._history.reader import unwritten_events
from trialhead._journal import JournalWriter
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model.specs import Reason, Severity
from trialhead._model.units import format_bytes
from trialhead._os.reactor import Reactor
from trialhead._storage import Storage

# Sorting very many checkpoints at each save would slow the run, so it then frees a little extra.
_MANY, _SLACK = 200, 0.01


class Cap:
    """Applies `max_total_bytes`. The ledger has it `count` each checkpoint that comes or goes."""

    def __init__(self, run: History, limit: int, note: Callable[..., None]) -> None:
        self._run, self._limit, self._note = run, limit, note
        self._size = size_of(
            it for it in map(run.every_checkpoint.__getitem__, self._present()) if not it.is_rays
        )
        self._due_above: float = limit
        self._largest, self._has_warned = 0, False

    def _present(self) -> Iterator[int]:
        return self._run.catalog.checkpoints_in("present")

    def count(self, change: int) -> None:
        self._size, self._largest = self._size + change, max(self._largest, change)

    def is_passed(self) -> bool:
        return self._size > (self._limit if is_over(self._run.state) else self._due_above)

    def is_near(self) -> bool:
        """Whether the next checkpoint may well cost others."""
        return self._size + self._largest > self._due_above

    def best(self) -> list[StoredCheckpoint]:
        return Holdings(self._run, self._present()).best

    def surplus(self, reporting: str | None) -> list[Deletion]:
        if not self.is_passed():
            return []
        limit, holdings = self._limit, Holdings(self._run, self._present(), reporting=reporting)
        slack = _SLACK * (len(holdings.present) > _MANY)
        going = holdings.down_to(limit * (1 - slack))
        left = holdings.size - size_of(going)
        self._due_above = left * (1 + slack) if slack and left > limit else limit
        if left > limit and not self._has_warned:
            self._has_warned = True
            message = holdings.why_over(f"max_total_bytes of {format_bytes(limit)}", going)
            message += " The run goes on, and deletes the rest."
            self._note("warning", "checkpoint-cap-passed", message, max_total_bytes=limit, size=left)
        message = f"the run's checkpoints passed max_total_bytes of {format_bytes(limit)}"
        return holdings.with_reasons(going, Reason("max_total_bytes", message, {"max_total_bytes": limit}))


class StoppedRun:
    """Holds the lease of a run that has no driver, so that a `Ledger` can delete from it."""

    now: Callable[[], float] = staticmethod(time.time)

    def __init__(self, storage: Storage, sweep: int | None) -> None:
        with ExitStack() as cleanup:
            self._reactor = cleanup.enter_context(closing(Reactor()))
            self.journal = cleanup.enter_context(closing(JournalWriter(storage)))
            self.background = cleanup.enter_context(closing(Background(self._reactor, "trialhead-storage")))
            self.storage, self.view = storage, History(RunState(only_sweep=sweep), storage, Objects(storage))
            self.view.fold(self.journal.history())
            self.state = self.view.state
            self.close = cleanup.pop_all().close

    def begin(self, rule: Rule) -> Cleaning:
        """As a restore would, it first writes down the end of a driver that was killed."""
        if self.state.created and self.state.in_other_sweep:
            self.record(ev.SweepRestored(self.now(), self.state.created.run_id))
        for event in unwritten_events(self.state, self.storage):
            self.record(event)
        self.record(ev.CleaningBegun(self.now()))
        return plan_cleaning(self.view, self.view.catalog.checkpoints_in("present"), rule)

    def finish(self) -> None:
        while self.background.outstanding:
            self._reactor.run_once()
        self.journal.sync()

    def record(self, event: ev.Event) -> None:
        self.journal.append(event)
        self.view.apply(event)

    def note(self, severity: Severity, code: str, message: str, job: str | None = None, **facts: Any) -> None:
        self.record(ev.Noted(self.now(), severity, Reason(code, message, facts), job))

    def when_durable(self, callback: Callable[[], object]) -> None:
        self.journal.sync()
        callback()

    def wake(self) -> None:
        """Nothing waits to start."""

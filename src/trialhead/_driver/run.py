"""A live run. Every change goes through `record`, so the journal and the state can't disagree."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from trialhead._core.state import RunState
from trialhead._driver.background import Background
from trialhead._history import History
from trialhead._journal import JournalWriter
from trialhead._journal.objects import Objects
from trialhead._journal.secrets import without_secrets
from trialhead._model import events as ev
from trialhead._model.specs import Reason, Severity
from trialhead._os.reactor import Callback, Reactor
from trialhead._setup.init import current_settings
from trialhead._storage import Storage

_ROUTINE = frozenset((ev.Reported, ev.WorkerReady, ev.MemorySampled, ev.CheckpointBegun, ev.JobWaiting))


class Run:
    def __init__(self, storage: Storage, objects: Objects, journal: JournalWriter, reactor: Reactor) -> None:
        self.state = RunState()
        self.storage, self.objects, self.journal, self.reactor = storage, objects, journal, reactor
        objects.hide(current_settings().env)  # Output and errors may quote the workers' variables.
        journal.save_objects = objects.save
        self.view = History(self.state, storage, objects, journal)
        self.background = Background(reactor, "trialhead-storage")
        self.observers: list[Callable[[ev.Event], None]] = []
        self.write_files: Callable[[], None] = lambda: None  # Result files otherwise lag the journal.
        self.changed = True  # Since jobs were last admitted.
        self._after_flush: list[Callback] = []
        self._noted: set[tuple[str, str]] = set()

    def record(self, event: ev.Event) -> None:
        event = without_secrets(event, self.objects.secrets)
        self.journal.append(event)
        self.view.apply(event)
        if type(event) not in _ROUTINE:
            self.changed = True
        for observe in self.observers:
            observe(event)

    def note(self, severity: Severity, code: str, message: str, job: str | None = None, **facts: Any) -> None:
        """Tells the user, once however often it happens."""
        if (code, message) not in self._noted:
            self._noted.add((code, message))
            self.record(ev.Noted(time.time(), severity, Reason(code, message, facts), job))

    def wake(self) -> None:
        self.changed = True

    def when_flushed(self, callback: Callback) -> None:
        """Runs it at the end of this turn, when a report and its decision have been written as one."""
        self._after_flush.append(callback)

    def when_durable(self, callback: Callback) -> None:
        if self.storage.local_root is not None:
            self.when_flushed(callback)
        else:
            self.journal.when_durable(lambda: self.reactor.call_soon(callback))

    def flush(self) -> None:
        self.journal.flush()
        while self._after_flush:
            callbacks, self._after_flush = self._after_flush, []
            for callback in callbacks:
                callback()
            self.journal.flush()

"""The runs that a dashboard shows. No other path is ever opened."""

from __future__ import annotations

import json
import threading
import time
from contextlib import suppress
from typing import Any

from trialhead._dashboard.answers import Answers
from trialhead._dashboard.panels import NotFoundError
from trialhead._history.reader import locate_sweep
from trialhead._journal import is_run, read_journal
from trialhead._journal.lease import latest_claim
from trialhead._model.errors import TrialheadError
from trialhead._storage import Storage, map_in_threads

MAX_OPEN = 16
LIST_EVERY_S = 5.0
SUMMARY_BUDGET_S = 1.0  # The runs that are left over are read at the next request.


class Catalog:
    """One run, whose name is "", or the runs directly inside a folder."""

    def __init__(self, root: Storage) -> None:
        self.root = root
        self.is_single = is_run(locate_sweep(root)[0])
        self._lock = threading.Lock()
        self._names: list[str] = [""] if self.is_single else []
        self._listed_at = -LIST_EVERY_S
        self._open: dict[str, Answers] = {}
        self._summaries: dict[str, tuple[object, dict[str, Any]]] = {}
        if not self.names():
            read_journal(root)  # Raises, and lists the runs nearby.

    def names(self) -> list[str]:
        with self._lock:
            if not self.is_single and time.monotonic() - self._listed_at > LIST_EVERY_S:
                known, folders = set(self._names), self.root.folders()
                found = map_in_threads(
                    lambda name: name in known or self._is_run(name), folders, self.root.transfers
                )
                self._names = [name for name, is_one in zip(folders, found, strict=True) if is_one]
                self._listed_at = time.monotonic()
            return self._names

    def _is_run(self, name: str) -> bool:
        with suppress(OSError, ValueError):
            return is_run(self.root.child(name))
        return False

    def answers(self, name: str) -> Answers:
        if name not in self.names():
            raise NotFoundError(f"There is no run {name!r} here.")
        with self._lock:
            known = self._open.pop(name, None)  # So that it moves to the end.
            self._open[name] = known or Answers(self.root.child(name))
            if len(self._open) > MAX_OPEN:
                del self._open[next(iter(self._open))]
            return self._open[name]

    def listing(self) -> dict[str, Any]:
        if self.is_single:
            return {"single": True}
        give_up_at = time.monotonic() + SUMMARY_BUDGET_S
        names = self.names()
        # Unread ones first, then the longest unchecked, so that every run gets its turn.
        unread = [name for name in reversed(names) if name not in self._summaries]
        for name in (*unread, *list(self._summaries)):
            if time.monotonic() > give_up_at:
                break
            self._summarise(name)
        runs = [{"folder": name, **self._summaries.get(name, (None, {}))[1]} for name in names]
        return {"single": False, "name": self.root.path.rpartition("/")[2], "runs": runs}

    def _summarise(self, name: str) -> None:
        known = self._summaries.get(name)
        try:
            lease = latest_claim(self.root.child(name))
            if known is None or known[0] != lease or known[1].get("outcome") == "running":
                known = lease, json.loads(self.answers(name).get("head", {}))
        except (TrialheadError, OSError) as error:
            known = None, {"outcome": "unreadable", "problem": str(error)}
        self._summaries.pop(name, None)
        self._summaries[name] = known

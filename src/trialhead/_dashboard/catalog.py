"""The runs that a dashboard shows. No other path is ever opened."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trialhead._dashboard.answers import Answers
from trialhead._dashboard.panels import NotFoundError
from trialhead._dashboard.panels.common import number_in
from trialhead._history.reader import locate_sweep
from trialhead._journal import is_run, read_journal
from trialhead._journal.lease import latest_claim
from trialhead._model.errors import TrialheadError
from trialhead._storage import Storage, map_in_threads

MAX_OPEN = 16
MAX_RUNS = 8  # In one comparison.
LIST_EVERY_S = 5.0
SUMMARY_BUDGET_S = 1.0  # The runs that are left over are read at the next request.
_SWEEP = re.compile(r"(?:([^/]+)/)?(sweep-[0-9]{1,9})")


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
        """`NAME/sweep-1` is the first of the sweeps that ran under a name."""
        sweep = _SWEEP.fullmatch(name)
        if name in self.names():
            folder = self.root.child(name)
        elif sweep and (sweep[1] or "") in self.names():
            folder = locate_sweep(self.root.child(sweep[1] or ""))[0].child(sweep[2])
        else:
            raise NotFoundError(f"There is no run {name!r} here.")
        with self._lock:
            known = self._open.pop(name, None)  # So that it moves to the end.
            self._open[name] = known or Answers(folder)
            if len(self._open) > MAX_OPEN:
                del self._open[next(iter(self._open))]
            return self._open[name]

    def compare(self, query: Mapping[str, str]) -> bytes:
        """The runs are named by `run0`, `run1` and so on."""
        names = [
            query.get(f"run{place}", "") for place in range(int(number_in(query, "count", 0)))[:MAX_RUNS]
        ]
        if len(set(names)) < max(2, len(names)):
            raise NotFoundError(f"A comparison needs 2 to {MAX_RUNS} different runs.")
        first, *others = map(self.answers, names)
        return first.compare(others)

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

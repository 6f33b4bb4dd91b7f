"""Answers a page's questions about one run, and remembers the answers while they hold."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import PANELS, NotFoundError
from trialhead._storage import Storage

LOOK_EVERY_S = 0.25
KEEP_S = 10.0  # Files in storage can change without a word in the journal.
REST_FACTOR = 5  # A costly answer is reused for this many times what it cost, so that it can't hog a core.
MAX_KEPT = 64


class _Kept(NamedTuple):
    body: bytes
    era: tuple[str, str]
    revision: int
    made_at: float
    cost_s: float


def encode(answer: Any) -> bytes:
    return json.dumps(answer, separators=(",", ":"), allow_nan=False).encode()


class Answers:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._lock = threading.Lock()
        self._run: FollowedRun | None = None
        self._looked_at = 0.0
        self._kept: dict[tuple[object, ...], _Kept] = {}

    def get(self, panel: str, query: Mapping[str, str]) -> bytes:
        if panel not in PANELS:
            raise NotFoundError(f"There is no panel {panel!r}.")
        with self._lock:
            run = self._current_run()
            key = (panel, *sorted(query.items()))
            kept = self._kept.pop(key, None)
            if kept is None or not _holds(kept, run):
                began = time.monotonic()
                body = encode(PANELS[panel](run, query))
                ended = time.monotonic()
                kept = _Kept(body, (run.epoch, run.view.outcome), run.revision, ended, ended - began)
            self._kept[key] = kept
            if len(self._kept) > MAX_KEPT:
                del self._kept[next(iter(self._kept))]
            return kept.body

    def _current_run(self) -> FollowedRun:
        if self._run is None:
            self._run = FollowedRun(self._storage)
        elif time.monotonic() - self._looked_at > LOOK_EVERY_S:
            self._run.catch_up()
        else:
            return self._run
        self._looked_at = time.monotonic()
        return self._run


def _holds(kept: _Kept, run: FollowedRun) -> bool:
    if kept.era != (run.epoch, run.view.outcome):
        return False
    age_s = time.monotonic() - kept.made_at
    is_unchanged = not run.is_live and kept.revision == run.revision
    return age_s < max(REST_FACTOR * kept.cost_s, KEEP_S * is_unchanged)

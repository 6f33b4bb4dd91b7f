"""Answers a page's questions about one run, and remembers the answers while they hold."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import PANELS, NotFoundError
from trialhead._dashboard.panels.compare import compare
from trialhead._model.lazy import collector_paused
from trialhead._storage import Storage

LOOK_EVERY_S = 0.25
KEEP_S = 10.0  # Files in storage can change without a word in the journal.
REST_FACTOR = 5  # A costly answer is reused for this many times what it cost, so that it can't hog a core.
MAX_KEPT = 64


class _Kept(NamedTuple):
    body: bytes
    eras: Sequence[tuple[str, str]]
    revisions: list[int]
    asked_at: float
    rests_s: float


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
            return self._answer((panel, *sorted(query.items())), [run], lambda: PANELS[panel](run, query))

    def compare(self, others: Sequence[Answers]) -> bytes:
        with ExitStack() as locks:
            for each in sorted((self, *others), key=id):  # In one order, so that no two wait for each other.
                locks.enter_context(each._lock)
            runs = [each._current_run() for each in (self, *others)]
            return self._answer(("compare", *(it.epoch for it in runs)), runs, lambda: compare(runs))

    def _answer(self, key: tuple[object, ...], runs: list[FollowedRun], make: Callable[[], Any]) -> bytes:
        eras, revisions = [(it.epoch, it.view.outcome) for it in runs], [it.revision for it in runs]
        kept, now = self._kept.pop(key, None), time.monotonic()
        is_unchanged = kept and kept.revisions == revisions and not any(it.is_live for it in runs)
        if (
            not kept
            or kept.eras != eras
            or now - kept.asked_at >= max(kept.rests_s, KEEP_S * bool(is_unchanged))
        ):
            cpu_before = time.thread_time()
            with collector_paused():
                body = encode(make())
            # Time in which storage or this process stood still is no reason for a long rest.
            waited_s = min(KEEP_S, REST_FACTOR * (time.monotonic() - now))
            kept = _Kept(
                body, eras, revisions, now, max(REST_FACTOR * (time.thread_time() - cpu_before), waited_s)
            )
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

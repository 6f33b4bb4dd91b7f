"""Keeps a run's state up to date by reading only what its journal has gained."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.reader import RunReader, locate_sweep
from trialhead._journal.lease import is_live, latest_claim
from trialhead._model import events as ev
from trialhead._model.values import Values, flatten
from trialhead._storage import Storage

MAX_METRICS = 500
RETRY_DAMAGED_S = 10.0


class FollowedRun:
    """Not safe for threads: hold one lock around `catch_up` and whatever reads the state."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self._sweep = locate_sweep(storage)
        self._read_from_start()

    def _read_from_start(self) -> None:
        self._reader = RunReader(self.storage, self._sweep, tolerant=True, observe=self._observe)
        self.epoch = secrets.token_hex(4)  # What a page has from another epoch no longer stands.
        self.view, self.state = self._reader.run, self._reader.run.state
        self.board = Leaderboard(self.view)
        self.metrics: dict[str, None] = {}  # The numeric ones, in the order of their first report.
        self.with_episodes: dict[str, None] = {}  # Ids of the jobs that report sample episodes.
        self.revision = 0
        self._changed_at: dict[str, int] = {}  # Each job's last revision, oldest first.
        self._known_shapes: set[tuple[object, ...]] = set()
        self._started_at = time.monotonic()
        self._driver, alive = self._look_at_lease()
        self._read_on(alive)

    def catch_up(self) -> None:
        driver, alive = self._look_at_lease()
        if self.view.damage is not None:
            if time.monotonic() - self._started_at > RETRY_DAMAGED_S:
                self._read_from_start()
        elif driver != self._driver or (
            self._reader.assumed_killed and alive and not self.state.in_other_sweep
        ):
            # It was restored or replaced, or its driver only slept.
            self._read_from_start()
        elif not self._reader.assumed_killed:
            try:
                self._read_on(alive)
            except FileNotFoundError:
                self._read_from_start()

    def _look_at_lease(self) -> tuple[object, bool]:
        number, claim = latest_claim(self.storage)
        return claim and (number, claim.pid, claim.birth, claim.folder), is_live(claim, self.storage)

    def _read_on(self, alive: bool) -> None:
        spec, epoch, revision = self.state.spec, self.epoch, self.revision
        try:
            self._reader.read_on(alive)
        finally:  # Storage may fail halfway, and the reader won't give those events again.
            if self.state.spec is spec and self.epoch == epoch:
                self.board.update(self.changed_since(revision))
            else:
                self.board = Leaderboard(self.view)

    def _observe(self, event: ev.Event) -> None:
        if self.state.in_other_sweep:
            return
        self.revision += 1
        if (job := getattr(event, "job", "")) in self.view.catalog.index_of:
            self._changed_at.pop(job, None)
            self._changed_at[job] = self.revision
        if isinstance(event, ev.Reported):
            for metrics in (event.metrics, *event.other_ranks):
                self._learn_names(metrics)
            if episodes_in(event.metrics):
                self.with_episodes[event.job] = None
        elif isinstance(event, ev.RunCreated):  # A new sweep under the same name replaces the old one.
            self.epoch = secrets.token_hex(4)
            for known in (self.metrics, self.with_episodes, self._changed_at, self._known_shapes):
                known.clear()

    def _learn_names(self, metrics: Values) -> None:
        shape = (*metrics, *map(type, metrics.values()))  # A metric may begin as text, such as "n/a".
        if shape in self._known_shapes or len(self.metrics) >= MAX_METRICS:
            return
        for key, value in flatten(metrics, self.state.spec.delimiter).items():
            is_ours = self.state.kind == "tune" and key in FILLED_IN_KEYS
            if key and isinstance(key, str) and isinstance(value, (int, float)) and not is_ours:
                self.metrics[key] = None
        if dict not in shape:
            self._known_shapes.add(shape)

    def changed_since(self, revision: int) -> Iterator[Job]:
        for job, changed_at in reversed(self._changed_at.items()):
            if changed_at <= revision:
                return
            yield self.view.every_job[job]

    @property
    def is_live(self) -> bool:
        return self.view.outcome == "running"

    def now(self) -> float:
        return self.view.clock(time.time())

    def metric_names(self) -> list[str]:
        """The run's own metric first."""
        spec = self.state.spec
        own = spec.objective.metric if spec.objective else spec.metric
        is_reported = own in self.metrics or own in FILLED_IN_KEYS
        return list(dict.fromkeys([own, *self.metrics] if own and is_reported else self.metrics))


def episodes_in(metrics: Values) -> list[Values]:
    """The sample episodes that an RL trainer adds to each report."""
    samples = metrics.get("samples")
    if not isinstance(samples, list):
        return []
    return [it for it in samples if isinstance(it, dict) and "prompt" in it and "completion" in it]

"""Keeps a run's state up to date by reading only what its journal has gained."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator

from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job
from trialhead._dashboard.metrics import Metrics
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.reader import RunReader, locate_sweep
from trialhead._journal.lease import is_live, latest_claim
from trialhead._model import events as ev
from trialhead._model.lazy import collector_paused
from trialhead._model.specs import Objective
from trialhead._storage import Storage

RETRY_DAMAGED_S = 10.0


class FollowedRun:
    """Not safe for threads: hold one lock around `catch_up` and whatever reads the state."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self._sweep = locate_sweep(storage)
        self._read_from_start()

    @collector_paused()
    def _read_from_start(self) -> None:
        self._reader = RunReader(self.storage, self._sweep, tolerant=True, observe=self._observe)
        self.epoch = secrets.token_hex(4)  # What a page has from another epoch no longer stands.
        self.view, self.state = self._reader.run, self._reader.run.state
        self.view.keep_loaded()
        self.board = Leaderboard(self.view)
        self.metrics = Metrics(self.view)
        self.revision = 0
        self._changed_at: dict[str, int] = {}  # Each job's last revision, oldest first.
        self._started_at = time.monotonic()
        self._driver, alive = self._look_at_lease()
        self._read_on(alive)
        self._read_metrics()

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
        self._read_metrics()

    def _read_metrics(self) -> None:
        known = len(self.metrics.names), len(self.metrics.with_episodes)
        self.metrics.read_some()
        self.revision += known != (len(self.metrics.names), len(self.metrics.with_episodes))

    def _look_at_lease(self) -> tuple[object, bool]:
        number, claim = latest_claim(self.storage)
        return claim and (number, claim.pid, claim.birth, claim.folder), is_live(claim, self.storage)

    def _read_on(self, alive: bool) -> None:
        spec, epoch, revision = self.state.spec, self.epoch, self.revision
        try:
            self._reader.read_on(alive)
        finally:  # Storage may fail halfway, and the reader won't give those events again.
            changed = list(self.changed_since(revision))
            if self.state.spec is spec and self.epoch == epoch:
                self.board.update(changed)
            else:
                self.board = Leaderboard(self.view)
            self.metrics.update(changed)

    def _observe(self, event: ev.Event) -> None:
        if self.state.in_other_sweep:
            return
        self.revision += 1
        if (job := getattr(event, "job", "")) in self.view.catalog.index_of:
            self._changed_at.pop(job, None)
            self._changed_at[job] = self.revision
        if isinstance(event, ev.RunCreated):  # A new sweep under the same name replaces the old one.
            self.epoch, self.metrics = secrets.token_hex(4), Metrics(self.view)
            self._changed_at.clear()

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
        """The run's own first."""
        names, own = self.metrics.names, [*(it.metric for it in self.objectives), self.state.spec.metric]
        return list(
            dict.fromkeys([*(it for it in own if it and (it in names or it in FILLED_IN_KEYS)), *names])
        )

    @property
    def objectives(self) -> tuple[Objective, ...]:
        spec = self.state.spec
        return spec.objectives or ((spec.objective,) if spec.objective else ())

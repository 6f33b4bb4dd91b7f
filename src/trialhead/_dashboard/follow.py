"""Keeps a run's state up to date by reading only what its journal has gained."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator

from trialhead._core import fold
from trialhead._core.rows import FILLED_IN_KEYS
from trialhead._core.state import Job, RunState
from trialhead._diagnose.gather import gather
from trialhead._diagnose.timing import clock
from trialhead._history import History
from trialhead._history.cut_off import unwritten_events
from trialhead._history.leaderboard import Leaderboard
from trialhead._history.sweeps import check_sweep_exists, locate_sweep
from trialhead._journal import read_journal
from trialhead._journal.lease import is_live, latest_claim
from trialhead._journal.objects import Objects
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
        self._reader = read_journal(self.storage, tolerant=True)
        self.epoch = secrets.token_hex(4)  # What a page has from another epoch no longer stands.
        self.state = RunState(only_sweep=self._sweep)
        objects = Objects(self.storage, self._reader.secrets, trusted=False, reveals=False)
        self.view = History(self.state, self.storage, objects)
        self.board = Leaderboard(self.state)
        self.metrics: dict[str, None] = {}  # The numeric ones, in the order of their first report.
        self.with_episodes: dict[str, None] = {}  # Ids of the jobs that report sample episodes.
        self.revision = 0
        self._changed_at: dict[str, int] = {}  # Each job's last revision, oldest first.
        self._known_shapes: set[tuple[object, ...]] = set()
        self._assumed_killed = self._drives_other_sweep = False
        self._started_at = time.monotonic()
        self._driver, alive = self._look_at_lease()
        self._read_on(alive)
        check_sweep_exists(self.state, self.storage)

    def catch_up(self) -> None:
        driver, alive = self._look_at_lease()
        if self.view.damage is not None:
            if time.monotonic() - self._started_at > RETRY_DAMAGED_S:
                self._read_from_start()
        elif driver != self._driver or (self._assumed_killed and alive and not self._drives_other_sweep):
            # It was restored or replaced, or its driver only slept.
            self._read_from_start()
        elif not self._assumed_killed:
            try:
                self._read_on(alive)
            except FileNotFoundError:
                self._read_from_start()

    def _look_at_lease(self) -> tuple[object, bool]:
        number, claim = latest_claim(self.storage)
        return claim and (number, claim.pid, claim.birth, claim.folder), is_live(claim, self.storage)

    def _read_on(self, alive: bool) -> None:
        """`alive` was asked before reading, so a driver that ends meanwhile isn't taken for a killed one."""
        changed: dict[str, None] = {}
        spec = self.state.spec
        try:
            for event in self._reader:
                self._apply(event, changed)
            self._drives_other_sweep = self.state.in_other_sweep
            alive = alive and not self._drives_other_sweep
            if not alive and not (self.state.drivers and self.state.drivers[-1].stopped):
                self._assumed_killed, self.state.in_other_sweep = True, False
                for event in unwritten_events(self.state, self.storage):
                    self._apply(event, changed)
        finally:  # Storage may fail halfway, and the reader won't give those events again.
            jobs = [self.state.jobs[it] for it in changed if it in self.state.jobs]
            if self.state.spec is spec:
                self.board.update(jobs)
            else:
                self.board = Leaderboard(self.state)
            for job in jobs:
                self._changed_at.pop(job.id, None)
                self._changed_at[job.id] = self.revision
        self.view.driver_alive = alive
        self.view.notices, self.view.damage = self._reader.notices, self._reader.damage

    def _apply(self, event: ev.Event, changed: dict[str, None]) -> None:
        fold.apply(self.state, event)
        if self.state.in_other_sweep:
            return
        self.revision += 1
        if (job := getattr(event, "job", None)) is not None:
            changed[job] = None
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
            yield self.state.jobs[job]

    @property
    def is_live(self) -> bool:
        return self.view.outcome == "running"

    def now(self) -> float:
        return clock(self.state, gather(self.view, check_storage=False), time.time())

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

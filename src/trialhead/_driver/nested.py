"""Serves the runs that trials drive themselves. A trial that waits for its gang lends it its CPUs."""

from __future__ import annotations

import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from trialhead._core.attempt import stimuli as st
from trialhead._core.pool import Pool, split_for_lending
from trialhead._driver.gang import Gang
from trialhead._driver.workers import Workers
from trialhead._engines.nested import EngineCall, EngineNotice
from trialhead._engines.protocol import Exit, Stream
from trialhead._model.errors import TrialheadError
from trialhead._model.resources import Node, Request, Slot, Wait
from trialhead._model.specs import Reason
from trialhead._worker.payload import Payload


class NestedRun:
    """One nested run. Its public methods are the engine calls that the trial's process may make."""

    def __init__(self, workers: Workers, gang: Gang, host: int) -> None:
        self._workers, self._engine = workers, workers.engine
        self.gang, self.host = gang, host
        self.kept = split_for_lending(gang.reservation.slots, gang.job.request.spare)[0]
        self.keys: dict[int, int] = {}  # Ours, by the nested run's.
        self.wanted: dict[int, Request] = {}
        self.children: dict[int, int] = {}  # The nested run's workers, by ours.
        self.closing_call: int | None = None
        self.orphaned = False
        self.blocked: tuple[Slot, ...] = ()  # Held by ranks that can't go on until `wanted` is granted.
        self._ours: dict[int, int] = {}
        self._payloads: dict[int, Payload] = {}

    @property
    def has_slots(self) -> bool:
        return len(self.keys) > len(self.wanted)

    @property
    def is_stuck(self) -> bool:
        """Whether nothing that it holds will come free until `wanted` is granted."""
        return bool(self.wanted) and (bool(self.blocked) or not self.has_slots)

    def nodes(self) -> tuple[Node, ...]:
        return self._engine.nodes()

    def check(self, request: Request, setting: str, kept: tuple[Slot, ...]) -> None:
        self._engine.check(request, setting, (*self.kept, *kept))

    def reserve(self, key: int, request: Request) -> tuple[Slot, ...] | Wait:
        if key not in self.keys:
            self.keys[key] = self._workers.new_key()
        answer = self._engine.reserve(self.keys[key], request)
        if isinstance(answer, Wait):
            self.wanted[key] = request
        else:
            self.wanted.pop(key, None)
        return answer

    def release(self, key: int) -> None:
        self.wanted.pop(key, None)
        self._engine.release(self.keys.pop(key))

    def lend(self, key: int) -> None:
        self._engine.lend(self.keys[key])

    def reclaim(self, key: int) -> bool:
        return self._engine.reclaim(self.keys[key])

    def set_blocked(self, slots: tuple[Slot, ...]) -> None:
        self.blocked = slots

    def share(self, name: int, payload: Payload) -> None:
        self._payloads[name] = payload

    def spawn(self, worker: int, slot: Slot, payload: int, preload: tuple[str, ...]) -> None:
        self._workers.learn(preload)
        self._ours[worker] = self._workers.spawn(self, slot, self._payloads[payload])
        self.children[self._ours[worker]] = worker
        self._workers.jobs[self._ours[worker]] = self.gang.job.id

    def send(self, worker: int, call_id: int, message: Any) -> None:
        if worker in self._ours:
            self._engine.send(self._ours[worker], call_id, message)

    def signal(self, worker: int, signum: int) -> None:
        if worker in self._ours:
            self._engine.signal(self._ours[worker], signum)

    def phase(self, worker: int) -> str:
        return self._engine.phase(self._ours[worker]) if worker in self._ours else "ending"

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        self.notify("on_message", self.children[worker], call_id, message)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self.notify("on_output", self.children[worker], stream, data)

    def on_exit(self, worker: int, exit: Exit) -> None:
        theirs = self.children.pop(worker)
        del self._ours[theirs]
        self.notify("on_exit", theirs, exit)
        self._workers.on_change()

    def notify(self, method: str, *arguments: Any) -> None:
        if self.closing_call is None and not self.orphaned:
            self._engine.send(self.host, 0, EngineNotice(method, arguments))

    def kill_children(self) -> None:
        for worker in self.children:
            self._engine.signal(worker, signal.SIGKILL)


class NestedRuns:
    def __init__(self, workers: Workers, gangs: Mapping[str, Gang], wake: Callable[[], None]) -> None:
        self._workers, self._engine, self._gangs, self._wake = workers, workers.engine, gangs, wake
        self._runs: dict[int, NestedRun] = {}  # By the worker that drives the nested run, oldest first.

    def serve(self, gang: Gang, worker: int, call_id: int, call: EngineCall) -> st.NestedRunChanged | None:
        answer: Any = None
        if call.method not in ("send", "signal"):
            self._wake()
        if call.method == "close":
            self._runs[worker].closing_call = call_id
            self._runs[worker].kill_children()
            return None
        try:
            if call.method == "open":
                self._open(gang, worker)
            else:
                answer = getattr(self._runs[worker], call.method)(*call.arguments)
        except TrialheadError as error:
            answer = error
        if call_id:
            self._engine.send(worker, call_id, answer)
        return st.NestedRunChanged(is_open=True) if call.method == "open" else None

    def _open(self, gang: Gang, worker: int) -> None:
        if gang.attempt.has_nested_run:
            raise TrialheadError(
                f"{gang.job.name} is already inside a fit(), and a job drives one run at a time. "
                "Call fit() from one thread of one rank."
            )
        self._runs[worker] = NestedRun(self._workers, gang, worker)
        self._engine.lend(gang.reservation.key)

    def on_worker_gone(self, worker: int) -> None:
        if nested := self._runs.get(worker):
            nested.orphaned = True
            nested.kill_children()
            self._wake()

    def check(self, kept: Sequence[Slot]) -> None:
        """Raises if a nested gang waits for what it can't get while `kept` is held."""
        for nested in self._runs.values():
            for request in nested.wanted.values():
                nested.check(request, "ScalingConfig", tuple(kept))

    def wait(self) -> Wait | None:
        """No new job starts while a nested gang waits, or it could take what that gang needs."""
        for nested in self._runs.values():
            if not nested.has_slots or nested.closing_call is not None:
                return Wait("gang", f"the workers of {nested.gang.job.name} to get their resources first")
        return None

    def advance(self) -> Iterator[tuple[Gang, st.Stimulus]]:
        if self._runs:
            yield from self._advance_runs()
        sharing = self._engine.sharing
        if sharing and (keys := sharing.parked_to_give_up()) and (youngest := self._youngest_in(keys)):
            message = "it and another run each held GPUs that the other was waiting for, so it gave way"
            yield youngest, st.Interrupt(Reason("gave-way", message))

    def _advance_runs(self) -> Iterator[tuple[Gang, st.Stimulus]]:
        for nested in list(self._runs.values()):
            is_ending = nested.orphaned or nested.closing_call is not None
            if is_ending and not nested.children and self._close(nested):
                del self._runs[nested.host]
                yield nested.gang, st.NestedRunChanged(is_open=False)
        if sharing := self._engine.sharing:
            stuck = (nested for nested in self._runs.values() if nested.is_stuck)
            sharing.set_parked([key for it in stuck for key in (it.gang.reservation.key, *it.keys.values())])
        for nested in self._runs.values():
            for key, request in list(nested.wanted.items()):
                try:
                    answered = not isinstance(nested.reserve(key, request), Wait)
                except TrialheadError:  # The trial will ask again, and hear of it.
                    answered = True
                if answered:
                    nested.notify("on_change")
        if self._runs and (youngest := self._deadlocked()):
            message = "it and other trials each held what the others' workers needed, so it gave way"
            yield youngest, st.Interrupt(Reason("gave-way", message))

    def _youngest_in(self, keys: Collection[int]) -> Gang | None:
        """None while one that was told to give way is still ending."""
        hosts = {key: it.gang.reservation.key for it in self._runs.values() for key in it.keys.values()}
        ours = {hosts.get(key, key) for key in keys}
        gangs = [gang for gang in self._gangs.values() if gang.reservation.key in ours]
        if any(gang.attempt.is_cut_short for gang in gangs):
            return None
        return max(gangs, key=lambda gang: gang.job.index, default=None)

    def _close(self, nested: NestedRun) -> bool:
        """False while the trial can't have its CPUs back."""
        for key in list(nested.keys):
            nested.release(key)
        if nested.orphaned:
            return True
        if has_them := self._engine.reclaim(nested.gang.reservation.key):
            self._engine.send(nested.host, nested.closing_call or 0, None)
        return has_them

    def _deadlocked(self) -> Gang | None:
        runs = list(self._runs.values())
        stuck = all(it.is_stuck and not it.gang.attempt.is_cut_short for it in runs)
        if not stuck or len(runs) < max(2, len(self._gangs)):
            return None
        pool = Pool(
            self._engine.nodes(),
            (slot for nested in runs for slot in nested.kept + nested.blocked),
        )
        if any(pool.place(request) for nested in runs for request in nested.wanted.values()):
            return None
        return max((nested.gang for nested in runs), key=lambda gang: gang.job.index)

"""Serves the runs that trials drive themselves. A trial that waits for its gang lends it its CPUs."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trialhead._core.pool import Pool, split_for_lending
from trialhead._driver.run import Run
from trialhead._driver.workers import Workers
from trialhead._engines.nested import EngineCall, EngineNotice
from trialhead._engines.protocol import Exit, Stream
from trialhead._model.errors import TrialheadError
from trialhead._model.resources import Node, Request, Slot, Wait
from trialhead._model.specs import Reason
from trialhead._worker.payload import Payload

if TYPE_CHECKING:
    from trialhead._driver.gang import Gang


class Borrower:
    """One nested run. Its public methods are the engine calls that the trial's process may make."""

    def __init__(self, run: Run, workers: Workers, gang: Gang, host: int) -> None:
        self._run, self._workers, self._engine = run, workers, workers.engine
        self.gang, self.host, self.job_id = gang, host, gang.job_id
        self.kept = split_for_lending(gang.seat.slots, gang.job.request.spare)[0]
        self.keys: dict[int, int] = {}  # Ours, by the nested run's.
        self.wanted: dict[int, Request] = {}
        self.children: dict[int, int] = {}  # The nested run's workers, by ours.
        self.closing_call: int | None = None
        self.orphaned = False
        self.blocked: tuple[Slot, ...] = ()  # Held by ranks that can't go on until `wanted` is granted.
        self._ours: dict[int, int] = {}
        self._payloads: dict[int, Payload] = {}

    @property
    def has_seats(self) -> bool:
        return len(self.keys) > len(self.wanted)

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
        self._run.wake()

    def notify(self, method: str, *arguments: Any) -> None:
        if self.closing_call is None and not self.orphaned:
            self._engine.send(self.host, 0, EngineNotice(method, arguments))

    def kill_children(self) -> None:
        for worker in self.children:
            self._engine.signal(worker, signal.SIGKILL)


class Nesting:
    def __init__(self, run: Run, workers: Workers, gangs: Mapping[str, Gang]) -> None:
        self._run, self._workers, self._engine, self._gangs = run, workers, workers.engine, gangs
        self._borrowers: dict[int, Borrower] = {}  # By the worker that drives the nested run, oldest first.

    def serve(self, gang: Gang, worker: int, call_id: int, call: EngineCall) -> None:
        answer: Any = None
        if call.method not in ("send", "signal"):
            self._run.wake()
        if call.method == "close":
            self._borrowers[worker].closing_call = call_id
            self._borrowers[worker].kill_children()
            return
        try:
            if call.method == "open":
                self._open(gang, worker)
            else:
                answer = getattr(self._borrowers[worker], call.method)(*call.arguments)
        except TrialheadError as error:
            answer = error
        if call_id:
            self._engine.send(worker, call_id, answer)

    def _open(self, gang: Gang, worker: int) -> None:
        if self.holds_anything_of(gang):
            raise TrialheadError(
                f"{gang.job.name} is already inside a fit(), and a job drives one run at a time. "
                "Call fit() from one thread of one rank."
            )
        self._borrowers[worker] = Borrower(self._run, self._workers, gang, worker)
        self._engine.lend(gang.seat.key)

    def on_worker_gone(self, worker: int) -> None:
        if borrower := self._borrowers.get(worker):
            borrower.orphaned = True
            borrower.kill_children()
            self._run.wake()

    def holds_anything_of(self, gang: Gang) -> bool:
        return any(borrower.gang is gang for borrower in self._borrowers.values())

    def check(self, kept: Sequence[Slot]) -> None:
        """Raises if a nested gang waits for what it can't get while `kept` is held."""
        for borrower in self._borrowers.values():
            for request in borrower.wanted.values():
                borrower.check(request, "ScalingConfig", tuple(kept))

    def wait(self) -> Wait | None:
        """No new job starts while a nested gang waits, or it could take what that gang needs."""
        for borrower in self._borrowers.values():
            if not borrower.has_seats or borrower.closing_call is not None:
                return Wait("gang", f"the workers of {borrower.gang.job.name} to get their resources first")
        return None

    def advance(self) -> None:
        for borrower in list(self._borrowers.values()):
            if (borrower.orphaned or borrower.closing_call is not None) and not borrower.children:
                self._close(borrower)
        for borrower in self._borrowers.values():
            for key, request in list(borrower.wanted.items()):
                try:
                    answered = not isinstance(borrower.reserve(key, request), Wait)
                except TrialheadError:  # The trial will ask again, and hear of it.
                    answered = True
                if answered:
                    borrower.notify("on_change")
        if self._borrowers and (youngest := self._deadlocked()):
            message = "it and other trials each held what the others' workers needed, so it gave way"
            youngest.stop(Reason("gave-way", message))

    def _close(self, borrower: Borrower) -> None:
        for key in list(borrower.keys):
            borrower.release(key)
        if borrower.orphaned:
            del self._borrowers[borrower.host]
            borrower.gang.end_if_done()
        elif self._engine.reclaim(borrower.gang.seat.key):
            del self._borrowers[borrower.host]
            self._engine.send(borrower.host, borrower.closing_call or 0, None)

    def _deadlocked(self) -> Gang | None:
        borrowers = list(self._borrowers.values())
        stuck = all(b.wanted and (b.blocked or not b.has_seats) and not b.gang.stopped for b in borrowers)
        if not stuck or len(borrowers) < max(2, len(self._gangs)):
            return None
        pool = Pool(
            self._engine.nodes(),
            (slot for borrower in borrowers for slot in borrower.kept + borrower.blocked),
        )
        if any(pool.place(request) for borrower in borrowers for request in borrower.wanted.values()):
            return None
        return max((borrower.gang for borrower in borrowers), key=lambda gang: gang.job.index)

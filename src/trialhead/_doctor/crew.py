"""Runs functions in workers on chosen nodes, and never waits for one beyond the limit."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trialhead._doctor.deadline import Deadline
from trialhead._driver.workers import Workers
from trialhead._engines.protocol import Engine, Exit, Stream
from trialhead._model import messages as m
from trialhead._model.errors import TrialheadError
from trialhead._model.resources import Node, Request, Slot, Wait
from trialhead._os.reactor import Reactor
from trialhead._worker import payload
from trialhead._worker.link import Link

SAY_WAITING_S = 10.0
TICK_S = 0.25
OUTPUT_KEPT = 1500


def _announced(work: Callable[[Link, Any], Any], link: Link, argument: Any) -> Any:
    link.tell(None)
    return work(link, argument)


class Errand:
    """One worker. Its function may pause in `link.call(value)` until it is told to go on."""

    job_id = None

    def __init__(self, node: Node, now: Callable[[], float]) -> None:
        self.node, self._now, self._began = node, now, now()
        self.worker = self.call_id = 0
        self.start_s: float | None = None
        self.value: Any = None  # What it passed to its latest call, or returned.
        self.failure: str | None = None
        self.failed_at = 0.0
        self.is_busy = True
        self._output = b""

    def fail(self, why: str) -> None:
        if self.is_busy or self.call_id:
            self.failure, self.failed_at, self.is_busy, self.call_id = why, self._now(), False, 0

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        if self.failure or isinstance(message, m.Preempted):
            return
        if self.start_s is None:
            self.start_s = self._now() - self._began
        if isinstance(message, m.FunctionDone) and message.error:
            self.fail(str(message.error))
        elif isinstance(message, m.FunctionDone) or call_id:
            self.value, self.call_id, self.is_busy = message if call_id else message.value, call_id, False

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._output = (self._output + data)[-OUTPUT_KEPT:]

    def on_exit(self, worker: int, exit: Exit) -> None:
        output = self._output.decode(errors="replace")
        why = exit.detail.removeprefix(f"On {self.node.host}: ")
        self.fail(why or f"Its worker ended with status {exit.code}.\n{output}".rstrip())


class Crew:
    def __init__(self, engine: Engine, deadline: Deadline) -> None:
        self.engine, self.deadline = engine, deadline
        self._reactor, self._workers = Reactor(), Workers(engine)

    def __enter__(self) -> Crew:
        self.engine.open(self._reactor, self._workers)
        return self

    def __exit__(self, *exception: object) -> None:
        self.deadline.begin("clean-up", "ending the workers")
        self.engine.close()
        self._reactor.close()

    def start(
        self,
        node: Node,
        work: Callable[[Link, Any], Any],
        argument: Any = None,
        preload: tuple[str, ...] = (),
    ) -> Errand:
        errand, code = Errand(node, self._reactor.now), payload.dump(partial(_announced, work))
        code.modules += preload
        errand.worker = self._workers.spawn(errand, Slot(node.id, {}), code)
        self.engine.send(errand.worker, 0, m.RunFunction(argument))
        return errand

    def run(
        self, nodes: Sequence[Node], doing: str, work: Callable[[Link, Any], Any], argument: Any = None
    ) -> list[Errand]:
        errands = [self.start(node, work, argument) for node in nodes]
        self.wait(errands, doing)
        return errands

    def go_on(self, errands: Sequence[Errand], answer: Any = None) -> None:
        for errand in errands:
            if errand.call_id:
                self.engine.send(errand.worker, errand.call_id, answer)
                errand.call_id, errand.is_busy = 0, True

    def wait(self, errands: Sequence[Errand], doing: str, together: bool = False) -> None:
        """Until each has paused, ended or run out of time. With `together`, one failure ends the wait."""

        def waiting_for() -> str | None:
            if together and any(errand.failure for errand in errands):
                return None
            return "; ".join(
                dict.fromkeys(f"{it.node.host}, {self._doing(it, doing)}" for it in errands if it.is_busy)
            )

        if self._turn_while(waiting_for):
            late = [errand for errand in errands if errand.is_busy]
            for errand in late:
                errand.fail(self.deadline.overdue(f"It was still {self._doing(errand, doing)}"))
            self.dismiss(late)

    def dismiss(self, errands: Sequence[Errand]) -> None:
        for errand in errands:
            if errand.worker in self._workers.owners:
                self.engine.signal(errand.worker, signal.SIGKILL)

    def reserve(self, request: Request) -> tuple[Slot, ...] | Wait:
        """Held until the end."""
        self.engine.check(request, "--num-nodes")
        ask = partial(self.engine.reserve, self._workers.new_key(), request)
        self._turn_while(lambda: it.detail if isinstance(it := ask(), Wait) else None)
        return ask()

    def nodes_once_known(self, ids: Sequence[str]) -> dict[str, Node]:
        """By id. Ray may grant a new node a moment before it lists it."""

        def known() -> dict[str, Node]:
            return {node.id: node for node in self.engine.nodes()}

        if self._turn_while(lambda: None if known().keys() >= set(ids) else "Ray to list its new nodes"):
            raise TrialheadError("Ray granted a node that it does not list. See `ray status`.")
        return known()

    def _doing(self, errand: Errand, doing: str) -> str:
        return self.engine.phase(errand.worker) if errand.start_s is None else doing

    def _turn_while(self, waiting_for: Callable[[], str | None]) -> bool:
        """Whether time ran out."""
        self.deadline.begin("cluster", "waiting for the engine", "See `ray status`.")
        began, limit_s, has_said = self._reactor.now(), self.deadline.seconds, False
        while what := waiting_for():
            waited_s = self._reactor.now() - began
            if waited_s > limit_s:
                return True
            if waited_s > SAY_WAITING_S and not has_said:
                has_said = True
                print(f"Waiting up to {limit_s:g} s for {what}.", file=sys.stderr, flush=True)
            tick = self._reactor.call_later(TICK_S, lambda: None)
            self._reactor.run_once()
            tick.cancel()
        return False

"""Runs functions in workers on chosen nodes, and never waits for one beyond the limit."""

from __future__ import annotations

import itertools
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trialhead._doctor.check import Deadline
from trialhead._engines.protocol import Engine, Exit, MemoryReading, Stream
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


class Probe:
    """One worker. Its function may pause in `link.call(value)` until it is told to go on."""

    def __init__(self, node: Node, now: Callable[[], float]) -> None:
        self.node, self._now, self._began = node, now, now()
        self.worker = self.call_id = 0
        self.start_s: float | None = None
        self.value: Any = None  # What it passed to its latest call, or returned.
        self.failure: str | None = None
        self.failed_at = 0.0
        self.is_busy = True
        self.output = b""

    def fail(self, why: str) -> None:
        if self.is_busy or self.call_id:
            self.failure, self.failed_at, self.is_busy, self.call_id = why, self._now(), False, 0

    def on_message(self, call_id: int, message: Any) -> None:
        if self.failure or isinstance(message, m.Preempted):
            return
        if self.start_s is None:
            self.start_s = self._now() - self._began
        if isinstance(message, m.FunctionDone) and message.error:
            self.fail(str(message.error))
        elif isinstance(message, m.FunctionDone) or call_id:
            self.value, self.call_id, self.is_busy = message if call_id else message.value, call_id, False

    def on_exit(self, exit: Exit) -> None:
        output = self.output.decode(errors="replace")
        why = exit.detail.removeprefix(f"On {self.node.host}: ")
        self.fail(why or f"Its worker ended with status {exit.code}.\n{output}".rstrip())


class Prober:
    """Starts probes on an engine, and is its listener."""

    def __init__(self, engine: Engine, deadline: Deadline) -> None:
        self.engine, self.deadline = engine, deadline
        self._reactor, self._numbers = Reactor(), itertools.count(1)
        self._live: dict[int, Probe] = {}  # By worker.

    def __enter__(self) -> Prober:
        self.engine.open(self._reactor, self)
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
    ) -> Probe:
        probe, code = Probe(node, self._reactor.now), payload.dump(partial(_announced, work))
        code.modules += preload
        probe.worker = next(self._numbers)
        self._live[probe.worker] = probe
        self.engine.spawn(probe.worker, Slot(node.id, {}), code)
        self.engine.send(probe.worker, 0, m.RunFunction(argument))
        return probe

    def run(
        self, nodes: Sequence[Node], doing: str, work: Callable[[Link, Any], Any], argument: Any = None
    ) -> list[Probe]:
        probes = [self.start(node, work, argument) for node in nodes]
        self.wait(probes, doing)
        return probes

    def go_on(self, probes: Sequence[Probe], answer: Any = None) -> None:
        for probe in probes:
            if probe.call_id:
                self.engine.send(probe.worker, probe.call_id, answer)
                probe.call_id, probe.is_busy = 0, True

    def wait(self, probes: Sequence[Probe], doing: str, together: bool = False) -> None:
        """Until each has paused, ended or run out of time. With `together`, one failure ends the wait."""

        def waiting_for() -> str | None:
            if together and any(probe.failure for probe in probes):
                return None
            return "; ".join(
                dict.fromkeys(f"{it.node.host}, {self._doing(it, doing)}" for it in probes if it.is_busy)
            )

        if self._turn_while(waiting_for):
            late = [probe for probe in probes if probe.is_busy]
            for probe in late:
                probe.fail(self.deadline.overdue(f"It was still {self._doing(probe, doing)}"))
            self.dismiss(late)

    def dismiss(self, probes: Sequence[Probe]) -> None:
        for probe in probes:
            if probe.worker in self._live:
                self.engine.signal(probe.worker, signal.SIGKILL)

    def reserve(self, request: Request) -> tuple[Slot, ...] | Wait:
        """Held until the end."""
        self.engine.check(request, "--num-nodes")
        ask = partial(self.engine.reserve, next(self._numbers), request)
        self._turn_while(lambda: it.detail if isinstance(it := ask(), Wait) else None)
        return ask()

    def nodes_once_known(self, ids: Sequence[str]) -> dict[str, Node]:
        """By id. Ray may grant a new node a moment before it lists it."""

        def known() -> dict[str, Node]:
            return {node.id: node for node in self.engine.nodes()}

        if self._turn_while(lambda: None if known().keys() >= set(ids) else "Ray to list its new nodes"):
            raise TrialheadError("Ray granted a node that it does not list. See `ray status`.")
        return known()

    def on_message(self, worker: int, call_id: int, message: Any) -> None:
        self._live[worker].on_message(call_id, message)

    def on_output(self, worker: int, stream: Stream, data: bytes) -> None:
        self._live[worker].output = (self._live[worker].output + data)[-OUTPUT_KEPT:]

    def on_exit(self, worker: int, exit: Exit) -> None:
        self._live.pop(worker).on_exit(exit)

    def on_memory(self, reading: MemoryReading) -> None:
        pass

    def on_change(self) -> None:
        pass

    def _doing(self, probe: Probe, doing: str) -> str:
        return self.engine.phase(probe.worker) if probe.start_s is None else doing

    def _turn_while(self, waiting_for: Callable[[], str | None]) -> bool:
        """Whether time ran out."""
        self.deadline.begin("cluster", "waiting for the engine", f"See `{self.engine.status_command}`.")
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

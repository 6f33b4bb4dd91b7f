"""An engine with no runtime above it, and a record of all that it says."""

import time
from collections import defaultdict

from tests.support.polling import PATIENCE_S
from trialhead._model import messages as m
from trialhead._model.resources import Request, Slot, Wait
from trialhead._os.reactor import Reactor
from trialhead._worker import payload


def request(*bundles, **options):
    return Request(tuple(bundles), **options)


class Bench:
    def __init__(self, engine):
        self.engine, self.reactor = engine, Reactor()
        self.messages, self.output, self.exits = defaultdict(list), defaultdict(bytes), {}
        self.readings, self.changes = [], 0
        self._payloads = []
        self._is_open = True
        engine.open(self.reactor, self)

    def close(self):
        if self._is_open:
            self._is_open = False
            self.engine.close()
            self.reactor.close()

    def until(self, condition):
        give_up_at = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            assert time.monotonic() < give_up_at, "Gave up waiting."
            self.reactor.call_later(0.05, lambda: None)
            self.reactor.run_once()
        return found

    def answer(self, key, wanted):
        """The first answer that is not "shortly"."""

        def settled():
            answer = self.engine.reserve(key, wanted)
            return None if isinstance(answer, Wait) and answer.kind == "placement" else answer

        return self.until(settled)

    def granted(self, key, wanted):
        return self.until(lambda: not isinstance(slots := self.engine.reserve(key, wanted), Wait) and slots)

    def start(self, worker, function, argument=None):
        """The worker calls `function(link, argument)`."""
        node = next(node for node in self.engine.nodes() if node.resources.get("CPU"))
        self._payloads.append(payload.dump(function))
        self.engine.spawn(worker, Slot(node.id, {}), self._payloads[-1])
        self.engine.send(worker, 0, m.RunFunction(argument))

    def heard(self, worker, count=1):
        """The worker's nth message, with its call id."""
        self.until(lambda: len(self.messages[worker]) >= count or worker in self.exits)
        assert len(self.messages[worker]) >= count, (self.exits[worker], self.output)
        return self.messages[worker][count - 1]

    def exit_of(self, worker):
        return self.until(lambda: self.exits.get(worker))

    def value_of(self, worker):
        assert self.exit_of(worker).code == 0
        _, done = self.messages[worker][-1]
        assert done.error is None
        return done.value

    def on_message(self, worker, call_id, message):
        assert worker not in self.exits
        self.messages[worker].append((call_id, message))

    def on_output(self, worker, stream, data):
        assert worker not in self.exits
        self.output[worker, stream] += data

    def on_exit(self, worker, exit):
        assert worker not in self.exits
        self.exits[worker] = exit

    def on_memory(self, reading):
        self.readings.append(reading)

    def on_change(self):
        self.changes += 1

"""The reports a second that one driver sustains: python benchmarks/cluster_reports.py [TRIALS [REPORTS_EACH]]

The driver is real: Tuner, ASHA, the journal and every trial's files. The cluster is simulated: 100 trials
on each node. Each trial reports again the moment that it has its answer, and each node sends memory readings
as a real one does. Messages are encoded and decoded, but the time that Ray takes to carry them is left out.
"""

import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import psutil

from trialhead import tune
from trialhead._engines.allocators.exclusive import ExclusiveAllocator
from trialhead._engines.protocol import Exit, MemoryReading
from trialhead._model import messages as m
from trialhead._model.resources import Node, ProcessMemory
from trialhead._setup import init
from trialhead._worker.frames import Unpacker, pack

PER_NODE = 100
READING_INTERVAL_S = 2.0  # Of a node whose trials' sizes hold steady.


def clocks():
    return time.perf_counter(), time.process_time()


def rates(count, began, ended):
    wall, cpu = (count / (end - start) for start, end in zip(began, ended, strict=True))
    return f"{wall:,.0f} reports a second ({cpu:,.0f} for each second of the driver's CPU time)"


class SimulatedCluster(ExclusiveAllocator):
    name, can_grow, is_nested, forks_here = "simulated", False, False, False

    def __init__(self, trials, reports_each):
        resources = {"CPU": float(PER_NODE), "memory": 1e12}
        super().__init__([Node(f"n{n}", f"n{n}", resources) for n in range(-(-trials // PER_NODE))])
        self._trials, self.wanted = trials, trials * reports_each
        self._node_of, self._on_node, self._outbox = {}, defaultdict(set), defaultdict(list)
        self._launched, self._unpacker, self._random = [], Unpacker(), random.Random(0)
        self.began = self.ended = None
        self.reports = 0

    def open(self, reactor, listener):
        self._reactor, self._listener = reactor, listener

    def close(self):
        pass

    def spawn(self, worker, slot, payload, preload=()):
        self._node_of[worker] = slot.node

    def send(self, worker, call_id, message):
        pack(("send", worker, call_id, message))
        if isinstance(message, m.RunFunction):
            self._end(worker, m.FunctionDone(True))
        elif isinstance(message, m.Launch):
            self._say(worker, "on_message", 0, m.Ready(worker, "host", "10.0.0.1"))
            self._on_node[self._node_of[worker]].add(worker)
            self._launched.append(worker)
            if len(self._launched) == self._trials:
                self._begin()
        elif self.reports < self.wanted:
            self._report(worker)
        else:
            self.ended = self.ended or clocks()
            self._end(worker, m.Finished(None))

    def _begin(self):
        self.began = clocks()
        self._read_memory()
        for worker in self._launched:
            self._report(worker)

    def _report(self, worker):
        self.reports += 1
        metrics = {name: self._random.random() for name in ("loss", "accuracy", "lr")}
        self._say(worker, "on_message", 1, m.Arrive(metrics, 1.0))

    def _end(self, worker, last_message):
        self._on_node[self._node_of[worker]].discard(worker)
        self._say(worker, "on_message", 0, last_message)
        self._say(worker, "on_exit", Exit(0))

    def _read_memory(self):
        self._reactor.call_later(READING_INTERVAL_S, self._read_memory)
        for node, workers in self._on_node.items():
            trees = {worker: (ProcessMemory(worker, "python", 10**9),) for worker in workers}
            self._post(node, ("on_memory", MemoryReading(node, 10**12, trees)))

    def _say(self, worker, method, *arguments):
        self._post(self._node_of[worker], (method, worker, *arguments))

    def _post(self, node, event):
        if not self._outbox[node]:
            self._reactor.call_soon(lambda: self._deliver(node))
        self._outbox[node].append(pack(event))

    def _deliver(self, node):
        for method, *arguments in self._unpacker.feed(b"".join(self._outbox.pop(node))):
            getattr(self._listener, method)(*arguments)


def main(trials=10_000, reports_each=30):
    cluster = SimulatedCluster(trials, reports_each)
    never_stops = tune.schedulers.ASHAScheduler(max_t=10**9, grace_period=10**8)
    with tempfile.TemporaryDirectory() as storage, mock.patch.object(init, "create_engine", lambda: cluster):
        launched = time.perf_counter()
        results = tune.Tuner(
            lambda config: None,
            param_space={"x": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=trials, scheduler=never_stops),
            run_config=tune.RunConfig(name="run", storage_path=storage, verbose=0),
        ).fit()
        finished, memory = clocks(), psutil.Process().memory_info().rss
        rows = sum(file.read_bytes().count(b"\n") for file in Path(storage, "run").glob("*/result.json"))
        assert (len(results), results.errors, rows) == (trials, [], cluster.wanted)
        print(f"{trials:,} trials were running after {cluster.began[0] - launched:.1f} s.")
        print(f"Answered: {rates(rows - trials, cluster.began, cluster.ended)}.")
        # Files are written in batches, and may lag behind the answers.
        print(f"With every trial ended and every file written: {rates(rows, cluster.began, finished)}.")
        print(f"The driver held {memory / 1e6:,.0f} MB after {rows:,} reports.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

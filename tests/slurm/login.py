"""The cluster of these tests, and what one scenario does on its login node."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from trialhead import runs

PATIENCE_S = 500  # Only catches a hang.
SCRIPTS = str(Path(__file__).with_name("scripts.py"))
PYTHON = shlex.join([sys.executable, SCRIPTS])
TRIALHEAD = shlex.join([sys.executable, "-m", "trialhead"])
_SMALL = "CPUs=2 RealMemory=4000"
# Whatever is preempted or killed has nodes of its own.
NODES = {
    "big": "CPUs=32 RealMemory=64000 Gres=gpu:4",
    "mid": "CPUs=24 RealMemory=48000 Gres=gpu:2",
    "extra": "CPUs=8 RealMemory=8000 Gres=gpu:4",
    **dict.fromkeys(("pair1", "pair2"), f"{_SMALL} Gres=gpu:1"),
    **dict.fromkeys(("low1", "low2", "graced", "spot", "doomed", "frail"), _SMALL),
}
PARTITIONS = {
    "main": "Nodes=big,mid Default=YES MaxTime=60",
    "gpu": "Nodes=extra",
    "pair": "Nodes=pair[1-2]",
    "low": "Nodes=low[1-2] MaxTime=60",
    "grace": "Nodes=graced,spot MaxTime=60 PreemptMode=CANCEL GraceTime=120",
    "urgent": "Nodes=low[1-2],graced,spot PriorityTier=2",
    "risky": "Nodes=big,doomed,frail MaxTime=60",
}


def scenario(test):
    """Its body runs on the login node, beside the others. The test waits for its outcome."""

    def outside(sandbox):
        failure = sandbox.call(lambda cluster, name=test.__name__: cluster.outcomes[name].result())
        assert failure is None, failure

    outside.scenario = test
    return outside


class Site:
    def __init__(self, cluster, name):
        self.cluster, self.ask, self.folder = cluster, cluster.ask, cluster.home / name[5:40]
        self.folder.mkdir()
        (self.folder / "output").touch()
        self._processes = []

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def submit(self, options, command, **env):
        return self.cluster.submit(options, command, self.folder, env)

    def launch(self, command, **env):
        """On the login node."""
        with (self.folder / "output").open("a") as output:
            process = subprocess.Popen(
                shlex.split(command),
                cwd=self.folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    def until(self, condition, interval_s=0.25):
        give_up_at = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            assert time.monotonic() < give_up_at, "Gave up waiting."
            time.sleep(interval_s)
        return found

    def until_said(self, text):
        self.until(lambda: text in self.output)

    def jobs(self, name):
        """The states of those that have not ended."""
        return sorted(self.ask(f"squeue --noheader --name={name} --format=%T").split())

    def final_state(self, job):
        """A job that is being requeued passes through the same states as one that ends."""
        ended = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")
        return self.until(lambda: (state := self.cluster.state(job)) in ended and state, 2)

    def restarts(self, job):
        return int(self.ask(f"squeue -h -t all -j {job} -O RestartCnt"))

    def lines(self, name):
        path = self.folder / name
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def until_counting(self, *names, steps=2):
        self.until(lambda: all(len(self.lines(f"steps-{name}")) >= steps for name in names))

    def until_counting_on(self, *names):
        """Once they have taken further steps, lets them end."""
        self.until_counting(*names, steps=max(len(self.lines(f"steps-{name}")) for name in names) + 2)
        (self.folder / "enough").touch()

    def result(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def shorten(self, job):
        """Brings its limit within the notice that an hour's job gets, however long it took to start."""
        self.ask(f"scontrol update JobId={job} EndTime=now+170")

    def preempt(self, *nodes):
        options = f"--partition=urgent --nodelist={','.join(nodes)} --nodes={len(nodes)} --cpus-per-task=2"
        return self.cluster.submit(options, "true", self.cluster.folder)

    def run(self, prefix=""):
        """The only one whose name starts so."""
        (folder,) = (self.folder / "runs").glob(f"{prefix}*")
        return runs.open(folder)

    def why(self, prefix=""):
        (folder,) = (self.folder / "runs").glob(f"{prefix}*")
        return " ".join(self.ask(f"{TRIALHEAD} why {folder}").split())

    def assert_each_step_once(self, *names, may_redo=False):
        """In the results, and unless a step was cut off, also in what the trials did."""
        counted = self.result("counted")
        assert counted["errors"] == 0
        assert counted["steps"]
        for name, reported in zip(names, counted["steps"], strict=False):
            begun = [int(line[0]) for line in self.lines(f"steps-{name}")]
            assert reported == list(range(1, begun[-1] + 1))
            assert begun == reported or (may_redo and len(begun) <= len(reported) + 2)

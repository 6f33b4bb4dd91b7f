"""Runs the workload in real processes, and checks from outside what a crash must never cost."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.durability import workload
from trialhead._history import open_run
from trialhead._history.ledger import check_checkpoints
from trialhead._journal import is_run
from trialhead._storage import open_storage

PATIENCE_S = 180


class Note(NamedTuple):
    word: str
    trial: int
    step: int
    pid: int


def wait_for(condition, what, interval_s=0.01):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(interval_s)
    return found


class Experiment:
    """One run, driven by one process after another."""

    def __init__(self, scratch, storage=None, **settings):
        self.scratch = Path(scratch)
        (self.scratch / "tmp").mkdir(parents=True, exist_ok=True)
        self.tally = self.scratch / "tally"
        self.tally.touch()
        storage = str(storage or self.scratch / "storage")
        self.settings = {**workload.DEFAULTS, **settings, "storage": storage, "tally": str(self.tally)}
        self.drivers = []
        self._mark = uuid.uuid4().hex
        self._finished_at = {}  # By trial: the length of the tally when the journal first had it finished.

    @property
    def uri(self):
        return f"{self.settings['storage']}/run"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for driver in self.drivers:
            driver.kill()
            driver.wait()

    def start(self, python=sys.executable, **environment):
        with open(self.scratch / f"driver{len(self.drivers)}.log", "wb") as log:
            driver = subprocess.Popen(
                [python, workload.__file__, json.dumps(self.settings)],
                env={
                    **os.environ,
                    "TMPDIR": str(self.scratch / "tmp"),
                    "EXPERIMENT": self._mark,
                    **environment,
                },
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.drivers.append(driver)
        return driver

    def output(self, driver):
        return (self.scratch / f"driver{self.drivers.index(driver)}.log").read_text()

    def finish(self, driver=None, **options):
        """Lets a driver run to its end, checks everything, and returns what it printed."""
        self.release()
        driver = driver or self.start(**options)
        assert driver.wait(PATIENCE_S) == 0, self.output(driver)
        run = self.check()
        trials = self.settings["trials"] if self.settings["kind"] == "tune" else 1
        steps = list(range(1, self.settings["steps"] + 1))
        assert [[row.report.metrics["step"] for row in run.rows(job)] for job in run.jobs()] == [
            steps
        ] * trials
        assert [[row.report.iteration for row in run.rows(job)] for job in run.jobs()] == [steps] * trials
        assert {job.status for job in run.jobs()} == {"TERMINATED"}
        self._check_nothing_is_left_over(run)
        return self.output(driver)

    def hold_at(self, trial, step, **options):
        """Starts a driver, and returns it once that trial waits after that step's report."""
        self.settings["hold"] = [trial, step]
        driver = self.start(**options)
        self.wait_while_running(
            driver, lambda: ("returned", trial, step) in [note[:3] for note in self.notes()]
        )
        assert driver.poll() is None, self.output(driver)
        return driver

    def release(self):
        Path(f"{self.tally}.go").touch()

    def wait_while_running(self, driver, condition):
        wait_for(lambda: driver.poll() is not None or condition(), "progress", 0.002)

    def kill(self, driver):
        driver.kill()
        driver.wait()
        return self.check()

    def notes(self):
        lines = self.tally.read_text().split("\n")[:-1]
        return [Note(word, *map(int, numbers)) for word, *numbers in map(str.split, lines)]

    def processes(self):
        """All that descend from our drivers, orphans too."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("EXPERIMENT") == self._mark:
                    found.append(process)
        return found

    def check(self):
        """What must hold whenever no driver runs."""
        wait_for(lambda: not self.processes(), "the driver's processes to end", 0.05)
        notes, returned = self.notes(), defaultdict(int)
        for index, note in enumerate(notes):
            assert index < self._finished_at.get(note.trial, len(notes)), (
                f"A finished trial ran again: {note}"
            )
            assert note.word != "step" or note.step > returned[note.trial], f"A saved step ran again: {note}"
            if note.word == "returned":
                returned[note.trial] = max(returned[note.trial], note.step)
        if not is_run(open_storage(self.uri)):
            assert not any(returned.values())
            return None
        run = open_run(self.uri)
        trial_of = {job.id: job.config.get("trial", 0) for job in run.jobs()}
        for job in run.jobs():
            errors = [it.failure for it in job.attempts if it.failure and it.failure.error_types]
            assert all("storage" in error.facts for error in errors), errors
            if job.status == "TERMINATED" and run.state.kind == "tune":
                self._finished_at.setdefault(trial_of[job.id], len(notes))
        self._check_checkpoints(run, trial_of, {note[1:3] for note in notes if note.word == "returned"})
        return run

    def _check_checkpoints(self, run, trial_of, reported):
        kept, expired = set(), set()
        for entry in check_checkpoints(run, digests=True):
            stored = entry.checkpoint
            assert entry.state in ("present", "deleted"), f"{stored.path}: {entry.reason}"
            if stored.row is not None:
                assert entry.state == "present" or stored.reason.kind == "num_to_keep", entry.reason
                (kept if entry.state == "present" else expired).add(
                    (trial_of[stored.job], stored.row.report.metrics["step"])
                )
        assert reported <= kept | expired, f"Reported checkpoints are lost: {reported - kept - expired}"
        for trial, step in expired:
            assert sum(it == trial and later > step for it, later in kept) >= self.settings["keep"]

    def _check_nothing_is_left_over(self, run):
        files = (entry.path for entry in run.storage.list())
        stored = {path.rpartition("/")[0] for path in files if "checkpoint_" in path.rpartition("/")[0]}
        assert stored == {it.path for it in run.state.checkpoints.values() if it.state == "present"}

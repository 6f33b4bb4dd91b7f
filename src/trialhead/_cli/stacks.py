"""Samples the stacks of a live job's workers with py-spy."""

from __future__ import annotations

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

import trialhead
from trialhead._history import History
from trialhead._journal.lease import latest_claim
from trialhead._model import events as ev
from trialhead._model.errors import MissingExtraError
from trialhead._os.process_ids import process_space

SAMPLES_PER_S = 50
_CLOCK_SLACK_S = 2.0
_PATIENCE_S = 60
_OUR_FOLDER = os.path.dirname(trialhead.__file__) + os.sep
_LIBRARY = re.compile(r"^<(frozen |string>)|/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")


class Frame(NamedTuple):
    function: str
    file: str
    line: int

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OUR_FOLDER) or "-packages/trialhead/" in self.file

    @property
    def is_users(self) -> bool:
        return not self.is_ours and not _LIBRARY.search(self.file)


Stack = tuple[Frame, ...]
"""Outermost first."""


class Sampled(NamedTuple):
    worker: ev.WorkerReady
    stacks: Counter[Stack]  # Of its main thread.
    problem: str | None = None


def sample(run: History, workers: list[ev.WorkerReady], seconds: int) -> list[Sampled]:
    """All at once, so that the ranks' stacks are of the same moments."""
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if (program := shutil.which("py-spy", path=search)) is None:
        raise MissingExtraError("`trialhead profile`", "py-spy", "dashboard")
    _, claim = latest_claim(run.storage)
    other_space = claim.host if claim and claim.space != process_space() else None

    def one(worker: ev.WorkerReady) -> Sampled:
        problem = _out_of_reach(worker, other_space)
        return Sampled(worker, Counter(), problem) if problem else _record(program, worker, seconds)

    with ThreadPoolExecutor(len(workers)) as threads:
        return list(threads.map(one, workers))


def _out_of_reach(worker: ev.WorkerReady, other_space: str | None) -> str | None:
    """A process id means something only where it was given out, and only while its process lives."""
    if worker.host != socket.gethostname():
        return f"It runs on {worker.host}, and this is {socket.gethostname()}. Run this command on that node."
    if worker.host == other_space:
        return "It runs in another container of this host. Run this command in that container."
    try:
        process = psutil.Process(worker.pid)
        if process.create_time() <= worker.t + _CLOCK_SLACK_S and process.status() != psutil.STATUS_ZOMBIE:
            return None
    except psutil.AccessDenied:
        return None
    except psutil.NoSuchProcess:
        pass
    return f"Its process ({worker.pid}) has ended."


def _record(program: str, worker: ev.WorkerReady, seconds: int) -> Sampled:
    with tempfile.TemporaryDirectory(prefix="trialhead-profile-") as folder:
        path = os.path.join(folder, "profile.json")
        command = [program, "record", "--pid", str(worker.pid), "--output", path, "--format", "speedscope"]
        command += ["--duration", str(seconds), "--rate", str(SAMPLES_PER_S), "--idle", "--full-filenames"]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=seconds + _PATIENCE_S
            )
        except subprocess.TimeoutExpired:
            return Sampled(worker, Counter(), "py-spy could not pause it. It may be stuck in a system call.")
        stacks = _main_thread(path) if os.path.exists(path) else Counter()
    return Sampled(worker, stacks, None if stacks else _explain(done.stderr.strip(), worker))


def _main_thread(path: str) -> Counter[Stack]:
    with open(path, encoding="utf-8", errors="replace") as file:
        profile = json.load(file)
    frames = [
        Frame(it["name"], it.get("file") or "", it.get("line") or 0) for it in profile["shared"]["frames"]
    ]
    for thread in profile["profiles"]:
        stacks = Counter(tuple(frames[it] for it in sample) for sample in thread["samples"] if sample)
        stack = next(iter(stacks), ())
        if any(it.is_ours for it in stack) and not stack[0].file.endswith("/threading.py"):
            return stacks
    return Counter()


def _explain(error: str, worker: ev.WorkerReady) -> str:
    if re.search("permission denied|not permitted|requires root|sudo", error, re.IGNORECASE):
        again = f"sudo {sys.executable} -m trialhead profile ..."
        return (
            f"This user may not inspect process {worker.pid} (ptrace is denied). Run `{again}`, "
            "or give the container the SYS_PTRACE capability."
        )
    if not psutil.pid_exists(worker.pid):
        return f"Its process ({worker.pid}) ended before the first sample."
    return f"py-spy took no sample: {error.splitlines()[0] if error else 'it gave no reason'}"

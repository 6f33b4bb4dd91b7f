"""Asks Slurm's controller through its own commands, and reads their answers. None needs accounting."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct

from trialhead._model.errors import SlurmError
from trialhead._model.resources import Resources

PATIENCE_S = 120.0  # For a controller that is restarting, or swamped.
RETRY_S = 5.0
MEBIBYTE = 1 << 20
_UNREACHABLE = re.compile(
    "Unable to contact|Socket timed out|Zero Bytes|temporarily|backup.*standby"
    "|Communication conn|did not answer"
)
# Any other of these would change what a command does or prints.
_STEERING = ("SLURM", "SRUN_", "SBATCH_", "SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_")
_NEEDED = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")

logger = logging.getLogger("trialhead.slurm")


class Config(Struct, frozen=True):
    kill_wait_s: float  # Between SIGTERM and SIGKILL.
    manages_gpus: bool  # Some sites hand out whole nodes, and don't tell Slurm of their GPUs.
    preempts: bool


class Job(Struct, frozen=True):
    """Times are seconds since 1970, or 0 where Slurm has none."""

    id: str
    state: str
    reason: str
    start: float
    end: float
    limit_s: float
    preempted_at: float
    # The rest is only from `describe_job`.
    restarts: int = 0
    is_batch: bool = False
    may_requeue: bool = False
    origin: str = ""  # Its folder and script.
    stderr: str = ""
    grants: dict[str, Resources] = {}  # By node.
    components: dict[str, int] = {}  # Of a heterogeneous job, by node.


class NodeType(Struct, frozen=True):
    partition: str
    is_default: bool
    resources: Resources
    count: int
    limit_s: float


def plain_environment() -> dict[str, str]:
    return {name: it for name, it in os.environ.items() if name in _NEEDED or not name.startswith(_STEERING)}


def is_unreachable(text: str) -> bool:
    return bool(_UNREACHABLE.search(text))


def run(*command: str, patience_s: float = PATIENCE_S) -> str:
    """Tries again while the controller is out of reach, for up to `patience_s`."""
    give_up_at, pause_s = time.monotonic() + patience_s, RETRY_S
    while True:
        try:
            done = subprocess.run(
                command,
                env=plain_environment() | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=max(1.0, give_up_at - time.monotonic()),
                start_new_session=True,
            )
            if done.returncode == 0:
                return done.stdout
            said = done.stderr.strip() or done.stdout.strip()
        except subprocess.TimeoutExpired:
            said = "The controller did not answer."
        except FileNotFoundError:
            advice = "Run this where Slurm's commands are on PATH, such as a login node."
            raise SlurmError(f"There is no `{command[0]}` here", "", advice) from None
        if not is_unreachable(said):
            raise SlurmError(f"`{command[0]}` failed", said)
        if time.monotonic() + pause_s >= give_up_at:
            raise SlurmError("Slurm's controller is out of reach", said, "See `scontrol ping`.")
        if pause_s == RETRY_S:
            logger.warning("Slurm's controller does not answer. Trying for up to %.0f s.", patience_s)
        time.sleep(pause_s)
        pause_s *= 2


class Poller:
    """Calls `look` on a thread: every `interval_s`, and when hurried, but never twice within `spacing_s`."""

    def __init__(self, look: Callable[[], None], interval_s: float, spacing_s: float) -> None:
        self._look, self._interval_s, self._spacing_s = look, interval_s, spacing_s
        self._hurried, self._closed = threading.Event(), threading.Event()
        self.hurry = self._hurried.set
        threading.Thread(target=self._run, name="trialhead-slurm", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._hurried.set()

    def _run(self) -> None:
        while True:
            self._hurried.wait(self._interval_s)
            self._hurried.clear()
            if self._closed.is_set():
                return
            try:
                self._look()
            except SlurmError as error:  # What runs goes on without the controller.
                logger.debug("%s", error)
            self._closed.wait(self._spacing_s)


@functools.cache
def config() -> Config:
    settings = dict(re.findall(r"(?m)^(\w+) += (.*)$", run("scontrol", "show", "config")))
    return Config(
        float(settings["KillWait"].split()[0]),
        "gpu" in settings["GresTypes"].split(","),
        settings["PreemptMode"] != "OFF",
    )


def describe_job(job: str, patience_s: float = PATIENCE_S) -> Job:
    return parse_job(job, run("scontrol", "--details", "show", "job", job, patience_s=patience_s))


def parse_job(job: str, text: str) -> Job:
    records = re.split(r"\n\s*\n(?=JobId=)", text.strip())
    grants: dict[str, Resources] = {}
    components = {}
    for number, record in enumerate(records):
        for hosts, cpus, memory, gres in re.findall(
            r"(?m)^ +Nodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES\w*=(.*)$", record
        ):
            grant = {"CPU": float(len(list(_numbers_in(cpus)))), "memory": float(int(memory) * MEBIBYTE)}
            for host in expand_hosts(hosts):
                grants[host] = {name: it for name, it in (grant | parse_gres(gres)).items() if it}
                components[host] = number
    # The first line ends with the job's name, and so may hold anything.
    fields = dict(reversed(re.findall(r"(?<= )(\w+)=(\S*)", records[0].partition("\n")[2])))
    paths = dict(re.findall(r"(?m)^   (WorkDir|Command|StdErr)=(.*)$", records[0]))
    if "JobState" not in fields:
        raise SlurmError(f"`scontrol show job {job}` gave no job", text.strip())
    return Job(
        job,
        fields["JobState"],
        fields["Reason"],
        _moment(fields["StartTime"]),
        _moment(fields["EndTime"]),
        parse_duration(fields["TimeLimit"]),
        _moment(fields.get("PreemptTime", "")),
        int(fields["Restarts"]),
        fields["BatchFlag"] != "0",
        fields["Requeue"] != "0",
        f"{paths.get('WorkDir')} {paths.get('Command')}",
        paths.get("StdErr", ""),
        grants,
        components if len(records) > 1 else {},
    )


def list_jobs() -> dict[str, Job]:
    """All of the user's, in one call."""
    columns = ("JobID", "State", "StartTime", "EndTime", "TimeLimit", "PreemptTime", "Reason")
    layout = ",".join(f"{column}:|" for column in columns)
    options = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}", f"--Format={layout}")
    return {
        job: Job(job, state, reason, _moment(start), _moment(end), parse_duration(limit), _moment(preempted))
        for job, state, start, end, limit, preempted, reason in _rows(run("squeue", *options), len(columns))
    }


def node_types() -> list[NodeType]:
    text = run("sinfo", "--noheader", "--all", "--exact", "--format=%P|%c|%m|%G|%D|%l|")
    return [
        NodeType(
            partition.removesuffix("*"),
            partition.endswith("*"),
            {"CPU": float(cpus), "memory": float(int(memory) * MEBIBYTE), **parse_gres(gres)},
            int(count),
            parse_duration(limit),
        )
        for partition, cpus, memory, gres, count, limit in _rows(text, 6)
        if cpus.isdecimal() and memory.isdecimal() and int(count)
    ]


def _rows(text: str, columns: int) -> Iterator[list[str]]:
    """A site's wrapper may print more."""
    cells = ([cell.strip() for cell in line.split("|")] for line in text.splitlines())
    return (row[:columns] for row in cells if len(row) > columns)


def parse_gres(text: str) -> Resources:
    """Reads "gpu:a100:2(IDX:0-1),licence(CNT:1)", and sinfo's "gpu:4(S:0-1),licence:1"."""
    counts: Resources = {}
    for entry in re.sub(r"\(.*?\)", "", re.sub(r"\(CNT:(\w+)\)", r":\1", text)).split(","):
        name, *rest = entry.strip().split(":")
        if name:
            count = re.fullmatch(r"(\d+)([KMGTP]?)", rest[-1].upper() if rest else "")
            amount = int(count[1]) * 1024 ** " KMGTP".index(count[2] or " ") if count else 1
            name = "GPU" if name == "gpu" else name
            counts[name] = counts.get(name, 0.0) + amount
    return counts


def parse_duration(text: str) -> float:
    """Any of Slurm's forms, such as "90", "1:30:00" or "2-12". Words, such as UNLIMITED, are no limit."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text)):
        return math.inf
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or math.inf


def expand_hosts(text: str) -> list[str]:
    """Reads "gpu[01-03,7],rack[1-2]n[1-2]"."""
    hosts = []
    for entry in re.findall(r"(?:[^,\[]|\[.*?\])+", text):
        pieces = re.split(r"\[(.*?)\]", entry)
        choices = [list(_numbers_in(piece)) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        hosts += ["".join(parts) for parts in itertools.product(*choices)]
    return hosts


def _numbers_in(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def _moment(text: str) -> float:
    return float(text) if text.isdecimal() else 0.0


def job_id_in(env: Mapping[str, str]) -> str:
    """One task of an array has the number of the whole array, and a requeue by that would hit them all."""
    if "SLURM_ARRAY_JOB_ID" in env and "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]

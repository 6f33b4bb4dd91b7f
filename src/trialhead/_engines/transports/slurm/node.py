"""The task that `srun` starts: it describes its node, and then is that node's agent."""

from __future__ import annotations

import binascii
import ipaddress
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from trialhead._engines.launchers.agent.main import Agent, check_versions
from trialhead._engines.machine import describe_machine
from trialhead._engines.settings import EngineSettings
from trialhead._engines.slurm import grant
from trialhead._model.resources import Node, Resources

MARK = b"\x1eTH"
SETUP, HELLO, DATA, FILE, TERMINATED = b"S", b"H", b"D", b"F", b"T"
BEAT_S = 10.0
MISSED_BEATS = 9
_LINE_BYTES = 48_000
_READ_BYTES = 1 << 16


class Setup(Struct, frozen=True):
    grant: Resources | None  # None if the job is this task's own, and so ends with it.
    manages_gpus: bool
    env: dict[str, str]
    job_env: dict[str, str]  # Slurm's variables that srun was not shown. This node's own come first.
    path: list[str]
    probe: str  # A file in the driver's folder for payloads.


class Hello(Struct, frozen=True):
    job: str
    node: Node
    sees_probe: bool


def lines_of(kind: bytes, data: bytes) -> bytes:
    step = _LINE_BYTES if kind == DATA else len(data) + 1
    pieces = (data[at : at + step] for at in range(0, len(data) or 1, step))
    return b"".join(MARK + kind + binascii.b2a_base64(piece) for piece in pieces)


class LineReader:
    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Each kind and its content. What others printed has the kind b""."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in filter(None, lines):
            foreign, _, ours = line.partition(MARK)
            if foreign:
                yield b"", foreign
            if ours:
                yield ours[:1], binascii.a2b_base64(ours[1:])


class _Streams:
    """Stands in for the agent's socket. Whatever else this process prints goes to standard error."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._reader = LineReader()
        self.missed_beats = 0

    def fileno(self) -> int:
        return self._input

    def read_setup(self) -> Setup:
        """The driver sends nothing more until it is answered."""
        while data := os.read(self._input, _READ_BYTES):
            for _, content in self._reader.feed(data):
                setup: Setup = pickle.loads(content)
                return setup
        sys.exit("The driver has gone.")

    def recv(self, size: int, /) -> bytes:
        if not (data := os.read(self._input, size)):
            return b""
        self.missed_beats, received = 0, []
        self.send_line(b"\n")  # See `link.Link._nudge`.
        for kind, content in self._reader.feed(data):
            if kind == FILE:
                with open(content, "rb") as file:
                    received.append(file.read())
                self.send_line(lines_of(FILE, content))
            else:
                received.append(content)
        if not received:
            raise BlockingIOError
        return b"".join(received)

    def sendall(self, data: bytes, /) -> None:
        self.send_line(lines_of(DATA, data))

    def send_line(self, line: bytes) -> None:
        self._output.write(line)
        self._output.flush()


def _own_address() -> str:
    """That of the interface which leads to the host where srun runs. Nothing is sent."""
    launcher = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
    with socket.socket(socket.AF_INET6 if ":" in launcher else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((launcher, 9))
        address = str(route.getsockname()[0])
    if not ipaddress.ip_address(address).is_loopback:
        return address
    import psutil  # srun is here too, and this host knows its own name by a loopback address, as on Debian.

    others = (it for each in psutil.net_if_addrs().values() for it in each if it.family == socket.AF_INET)
    return next((it.address for it in others if not ipaddress.ip_address(it.address).is_loopback), address)


def _cancel_when_silent(streams: _Streams, job: str) -> None:
    """If the login node itself dies, no one else gives this node back. A clock would count a suspension."""
    while streams.missed_beats < MISSED_BEATS:
        time.sleep(BEAT_S)
        streams.missed_beats += 1
    subprocess.run(["scancel", job], check=False)


def main() -> None:
    check_versions(sys.argv[1])
    streams, job = _Streams(), os.environ["SLURM_JOB_ID"]
    # Workers get these too, and go on to a checkpoint. Slurm's --signal sends the latter two as warnings.
    signal.signal(signal.SIGTERM, lambda *_: os.write(2, lines_of(TERMINATED, b"")))
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)
    setup = streams.read_setup()
    granted = setup.grant
    if granted is None:
        from trialhead._engines.slurm.client import describe_job

        threading.Thread(target=_cancel_when_silent, args=(streams, job), daemon=True).start()
        (granted,) = describe_job(job).grants.values()
    settings = grant.within(granted, setup.manages_gpus, EngineSettings(env=setup.env))
    node = replace(describe_machine(settings), host=os.environ["SLURMD_NODENAME"], ip=_own_address())
    env = grant.for_trials({**setup.job_env, **os.environ}) | {"TRIALHEAD_NODE_IP": node.ip} | settings.env
    os.environ.clear()
    os.environ.update(env)
    sys.path[:] = setup.path
    streams.send_line(lines_of(HELLO, pickle.dumps(Hello(job, node, os.path.exists(setup.probe)))))
    Agent(streams).serve()

"""The driver's end of the relays. Nothing blocks: Ray's threads fill a queue that the loop empties."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import queue
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trialhead._engines.protocol import Channel, Exit
from trialhead._engines.ray.cluster import Cluster
from trialhead._engines.ray.tasks import PLAIN_ENVIRONMENT
from trialhead._engines.settings import EngineSettings
from trialhead._engines.transports.ray import relay
from trialhead._model.resources import Node
from trialhead._os.variables import yes_or_flag_from_env
from trialhead._switching import SHIM_FOLDER
from trialhead._worker import frozen, ray_core
from trialhead._worker.frames import Unpacker

ray.cloudpickle.register_pickle_by_value(relay)

_STORED_FROM = 1 << 16
# The driver's other variables describe its own machine, or are secrets that no one asked us to send.
_FORWARDED = ("NCCL_", "TORCH_NCCL_", "TRIALHEAD_", "TUNE_", "RAY_TRAIN_", "RAY_AIR_", "RAY_CHDIR_")


class _Start(NamedTuple):
    """How a node's agent is started. When any of it changes, the agent is replaced."""

    command: str  # For a shell; empty for the Python that Ray runs on that node.
    env: dict[str, str]
    path: tuple[str, ...]  # Importable where they exist; relative ones are inside the working_dir.
    cwd: str


class RayTransport:
    def __init__(self, cluster: Cluster, settings: EngineSettings) -> None:
        self._idle, self._start = cluster.idle_channels, _start_for(cluster.address, settings)

    def connect(self, node: Node, arguments: Sequence[str]) -> Channel:
        start = self._start._replace(env={**self._start.env, "TRIALHEAD_NODE_IP": node.ip})
        if kept := self._idle.pop(node.id, None):
            if isinstance(kept, _RelayChannel) and kept.start == start and kept.is_usable():
                return kept
            kept.close()
        return _RelayChannel(node.id, start, arguments)

    def keep(self, node: Node, channel: Channel) -> None:
        if self._idle.setdefault(node.id, channel) is not channel:
            channel.close()

    def stage(self, frame: bytes) -> Any:
        """A large one goes in Ray's object store, so that nodes can fetch it from each other."""
        return ray.put(frame) if len(frame) >= _STORED_FROM else frame


def _start_for(address: str, settings: EngineSettings) -> _Start:
    context = ray.get_runtime_context()
    job = dict(context.runtime_env)
    of_job = job.get("env_vars", {})
    env = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    env = {name: value for name, value in env.items() if name not in of_job}
    exports = yes_or_flag_from_env("SKYRL_LD_LIBRARY_PATH_EXPORT", {**os.environ, **settings.env})
    if exports and "LD_LIBRARY_PATH" in os.environ:
        env["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    env |= {name: value for name, value in of_job.items() if name in relay.SET_FOR_THE_ACTOR}
    # Ray applies the job's own variables, and fills in each node's values where they refer to others.
    env |= {name: value for name, value in settings.env.items() if of_job.get(name) != value}
    # So that Ray calls in a trial reach this cluster, with the same code and named actors.
    env["RAY_ADDRESS"], env[ray_core.NAMESPACE] = address, context.namespace
    env[ray_core.JOB_CONFIG] = json.dumps({"runtime_env": job, "metadata": {}})
    shipped = settings.runtime_env.get("working_dir", ".") if job.get("working_dir") else None
    env[frozen.SHIPPED_VARIABLE] = os.path.realpath(shipped) if shipped else ""
    path = _import_path(None if shipped is None else os.path.realpath(shipped))
    return _Start(job.get("py_executable", ""), env, path, "" if shipped else os.getcwd())


def _import_path(shipped: str | None) -> tuple[str, ...]:
    """The user's own folders. Installed packages are each node's own affair."""
    installed = tuple(os.path.realpath(prefix) + os.sep for prefix in (sys.prefix, sys.base_prefix))
    path = []
    for entry in (os.path.realpath(entry) for entry in sys.path if entry != SHIM_FOLDER):
        if "-packages" in entry or (entry.startswith(installed) and "python3" in entry):
            continue
        inside = shipped is not None and (entry + os.sep).startswith(shipped + os.sep)
        path.append(os.path.relpath(entry, shipped) if inside else entry)
    return tuple(dict.fromkeys(path))


@functools.cache
def _relay_class() -> Any:
    return ray.remote(num_cpus=0, max_concurrency=8, max_task_retries=-1)(relay.Relay)


class _RelayChannel:
    def __init__(self, node: str, start: _Start, arguments: Sequence[str]) -> None:
        self.start = start
        self.wake: Callable[[], None] = lambda: None
        self._relay_is_up = self._has_answered = False
        self._loss: str | BaseException = ""  # The agent's last output, or Ray's error.
        self._unpacker = Unpacker()
        self._received: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._writes, self._reads = itertools.count(), itertools.count()
        self._writing: Any = None
        on_node = NodeAffinitySchedulingStrategy(node, soft=False)
        environment = PLAIN_ENVIRONMENT if start.command else None
        actor_class = _relay_class().options(scheduling_strategy=on_node, runtime_env=environment)
        self._actor = actor_class.remote(*start, arguments)
        self._ask_for_more()

    def write(self, frames: Sequence[Any]) -> None:
        for are_bytes, alike in itertools.groupby(frames, lambda frame: isinstance(frame, bytes)):
            for data in [b"".join(alike)] if are_bytes else alike:
                self._writing = self._actor.write.remote(next(self._writes), data)

    def read(self, wait_s: float = 0.0) -> list[Any] | None:
        try:
            answer = self._received.get(wait_s > 0, wait_s or None)
        except queue.Empty:
            return []
        outcome = answer.exception() or answer.result()
        if not isinstance(outcome, bytes):
            self._loss = outcome
            self.close()
            return None
        self._ask_for_more()
        self._relay_is_up, self._has_answered = True, self._has_answered or bool(outcome)
        return self._unpacker.feed(outcome)

    def why_lost(self, is_draining: bool) -> tuple[Exit, bool]:
        why = self._loss
        if isinstance(why, str):
            if self._has_answered:
                return Exit(None, detail=f"The process that looks after workers, {why}"), False
            return Exit(None, cause="start", detail=f"The start command {why}"), False
        if isinstance(why, ray.exceptions.RuntimeEnvSetupError):
            return Exit(None, cause="start", detail=f"Ray could not set up the runtime_env: {why}"), False
        if isinstance(why, ray.exceptions.OutOfMemoryError):
            return Exit(None, cause="memory", detail="Ray ended its workers, since memory ran out."), False
        if is_draining or getattr(why, "preempted", False):
            return Exit(None, cause="preemption", detail="The node was drained, and has shut down."), True
        said = " ".join(line for line in str(why).splitlines()[1:] if not line.startswith("\t")) or str(why)
        if isinstance(why, ray.exceptions.ActorUnschedulableError) or "node has died" in said.lower():
            return Exit(None, detail=f"The node has died. Ray says: {said}"), True
        never_began = not self._relay_is_up and "node" not in said.lower()
        detail = f"Ray lost the process that we run there: {said}"
        return Exit(None, cause="start" if never_began else None, detail=detail), False

    def phase(self) -> str:
        if not self._relay_is_up:
            return "waiting for Ray to start a process there, and to set up its runtime_env"
        return (
            f"running its start command, `{self.start.command}`" if self.start.command else "starting Python"
        )

    def is_usable(self) -> bool:
        """Between runs: drops what the last one left unread, and so finds whether the agent has died."""
        while not self._received.empty():
            if self.read() is None:
                return False
        return True

    def close(self) -> None:
        self.wake = lambda: None
        with contextlib.suppress(ray.exceptions.RayError, ValueError):  # Ray may be gone before us.
            if ray.is_initialized():
                for call in (self._reading, self._writing):  # Or Ray would print that it retries them.
                    if call is not None:
                        ray.cancel(call)
                ray.kill(self._actor)

    def _ask_for_more(self) -> None:
        self._reading = self._actor.read.remote(next(self._reads))
        self._reading.future().add_done_callback(self._on_answer)

    def _on_answer(self, answer: Future[Any]) -> None:
        self._received.put(answer)
        self.wake()

"""Forks sandbox processes. It is itself forked while the worker has no model, process group or CUDA state."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from trialhead._os import process_trees
from trialhead._worker import frameworks, session, sigterm
from trialhead.rl._envs.server import SandboxServer
from trialhead.rl._envs.task import Task


class ForkServer:
    def __init__(self, task: Task) -> None:
        self._socket, theirs = socket.socketpair()
        self._requests = Connection(os.dup(self._socket.fileno()))
        self.pid = _fork(partial(self._serve, theirs, task))
        theirs.close()

    def spawn(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            self._requests.send(None)
            socket.send_fds(self._socket, [b"\0"], [theirs.fileno()])
        return self._requests.recv(), Connection(ours.detach())

    def kill(self, pid: int) -> int:
        """Ends a process and all that it started. Returns its exit code, which tells how a dead one died."""
        self._requests.send(pid)
        code: int = self._requests.recv()
        return code

    def close(self) -> None:
        self._requests.close()
        self._socket.close()
        os.waitpid(self.pid, 0)

    def _serve(self, worker: socket.socket, task: Task) -> None:
        self._requests.close()
        self._socket.close()
        session.set_current(None)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A preemption notice is for the worker to act on.
        gc.freeze()  # A collection in a child would copy every page that it looks at.
        process_trees.adopt_orphans()
        requests, servers = Connection(os.dup(worker.fileno())), set[int]()

        def become_server(fd: int) -> None:
            requests.close()
            worker.close()
            _run_server(task, fd)

        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if (pid := requests.recv()) is None:
                    (fd,) = socket.recv_fds(worker, 1, 1)[1]
                    servers.add(answer := _fork(partial(become_server, fd)))
                    os.close(fd)
                else:
                    servers.remove(pid)
                    answer = _end(pid)
                    _end_children_but(servers)
                requests.send(answer)
        _end_children_but(set())


def _run_server(task: Task, fd: int) -> None:
    os.setsid()  # So that code which signals its own process group hits nobody else.
    os.set_inheritable(fd, False)
    # The step under way must outlast a notice. Unlike SIG_IGN, a handler is not passed on to programs.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sigterm.keep_from_forks({signal.SIGTERM}, lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    process_trees.adopt_orphans()
    frameworks.seed_generators(None)
    with contextlib.suppress(EOFError, ConnectionError):
        SandboxServer(task, Connection(fd)).serve()


def _fork(run: Callable[[], Any]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    try:
        run()
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _end(pid: int) -> int:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _end_children_but(servers: set[int]) -> None:
    while orphans := set(process_trees.children_of(os.getpid())) - servers:
        for pid in orphans:
            _end(pid)

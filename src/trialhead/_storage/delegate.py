"""Makes a forked process's object-store requests in a fresh interpreter, where obstore works.

Each request has a socket pair of its own and a thread at the far end, so requests run side by side. The
delegate ends when the process that started it does.
"""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from trialhead._storage.address import Address
from trialhead._storage.client import Client
from trialhead._storage.retry import RequestError


class DelegatedClient:
    """Has the methods of `Client`."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve()"],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=theirs.fileno(),
                cwd="/",
            )

    def _connect(self) -> Connection:
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        ours.setblocking(True)
        return Connection(ours.detach())

    def _call(self, method: str, *arguments: Any) -> Any:
        parts, arguments = (arguments[-1], arguments[:-1]) if method == "put_parts" else (None, arguments)
        try:
            with self._connect() as connection:
                connection.send((self._address, method, arguments))
                if parts is not None:
                    with suppress(ConnectionError):  # It has failed already, and its answer says why.
                        for part in parts:
                            connection.send_bytes(part)
                        connection.send_bytes(b"")
                error, result = connection.recv()
        except (EOFError, ConnectionError):
            raise RequestError("unavailable", "the process that makes the requests ended") from None
        if error is not None:
            raise error
        return result

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._call(method, *arguments)


def serve() -> None:
    import functools
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Its owner may still want to store something.
    client_at = functools.cache(Client)

    def answer(descriptor: int) -> None:
        os.set_blocking(descriptor, True)
        with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
            address, method, arguments = connection.recv()
            if method == "put_parts":
                arguments = (*arguments, iter(connection.recv_bytes, b""))
            outcome: tuple[Exception | None, Any]
            try:
                outcome = None, getattr(client_at(address), method)(*arguments)
            except Exception as error:
                outcome = error, None
            connection.send_bytes(pickle.dumps(outcome))

    control = socket.socket(fileno=0)
    control.setblocking(True)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=answer, args=descriptors, daemon=True).start()
    os._exit(0)

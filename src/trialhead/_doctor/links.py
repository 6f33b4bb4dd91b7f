"""Tries a connection from every node to every other. Gloo and NCCL would retry a blocked one in silence."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trialhead._doctor.check import Check
from trialhead._doctor.crew import Crew
from trialhead._model.errors import BlockedLinkError
from trialhead._model.resources import Node
from trialhead._model.units import count_of
from trialhead._worker.link import Link

CONNECT_TIMEOUT_S = 10.0
MESSAGE_BYTES = 1 << 16  # Several full packets, which a link with the wrong MTU drops.
MAX_LISTED = 6
MAX_THREADS = 256


def check_links(crew: Crew, nodes: Sequence[Node]) -> Check:
    timeout_s = min(CONNECT_TIMEOUT_S, crew.deadline.seconds / 3)
    errands = [crew.start(node, _listen_and_knock, (node.ip, timeout_s)) for node in nodes]
    try:
        crew.wait(errands, "opening a port", together=True)
        doors = [(errand.node.ip, errand.value) for errand in errands]
        if not any(errand.failure for errand in errands):
            crew.go_on(errands, doors)
            crew.wait(errands, "connecting to the other nodes", together=True)
        if broken := [f"On {errand.node.host}: {errand.failure}" for errand in errands if errand.failure]:
            return Check("links", "failed", "\n".join(broken))
    finally:
        crew.dismiss(errands)
    blocked = [
        BlockedLinkError(errand.node.host, target.host, port, cause)
        for errand in errands
        for target, (_, port), cause in zip(nodes, doors, errand.value, strict=True)
        if cause
    ]
    if not blocked:
        return Check("links", "ok", f"each of the {len(nodes)} nodes reaches every other")
    first, *others = blocked
    lines = [f"Nor can {it.source} connect to {it.target} ({it.cause})." for it in others[:MAX_LISTED]]
    more = [f"And {count_of(len(others) - MAX_LISTED, 'more link')}."] * (len(others) > MAX_LISTED)
    return Check("links", "failed", "\n".join([str(first), *lines, *more]))


def _listen_and_knock(link: Link, argument: tuple[str, float]) -> None:
    """Tells its port, then what went wrong at each door, and listens until it is dismissed."""
    ip, timeout_s = argument
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=4096) as server:
        threading.Thread(target=_accept, args=(server,), daemon=True).start()
        doors = link.call(server.getsockname()[1])
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            causes = list(pool.map(lambda door: _knock(door, timeout_s), doors))
        link.call(causes)


def _accept(server: socket.socket) -> None:
    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.recv(MESSAGE_BYTES, socket.MSG_WAITALL)
            connection.sendall(b".")

    while True:
        threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()


def _knock(door: tuple[str, int], timeout_s: float) -> str | None:
    try:
        connection = socket.create_connection(door, timeout_s)
    except OSError as error:
        return error.strerror or f"no answer in {timeout_s:.2g} s"
    with connection, contextlib.suppress(OSError):
        connection.sendall(bytes(MESSAGE_BYTES))
        if connection.recv(1):
            return None
    return "it connects, but data does not get through: compare the nodes' MTUs"

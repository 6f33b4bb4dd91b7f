"""Tries a connection from every node to every other. Gloo and NCCL would retry a blocked one in silence."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trialhead._doctor.check import Check
from trialhead._doctor.probes import Prober
from trialhead._model.errors import BlockedLinkError
from trialhead._model.resources import Node
from trialhead._model.units import count_of
from trialhead._worker.link import Link

CONNECT_TIMEOUT_S = 10.0
MESSAGE_BYTES = 1 << 16  # Several full packets, which a link with the wrong MTU drops.
MAX_LISTED = 6
MAX_THREADS = 256


def check_links(prober: Prober, nodes: Sequence[Node]) -> Check:
    timeout_s = min(CONNECT_TIMEOUT_S, prober.deadline.seconds / 3)
    probes = [prober.start(node, _listen_and_connect, (node.ip, timeout_s)) for node in nodes]
    try:
        prober.wait(probes, "opening a port", together=True)
        addresses = [(probe.node.ip, probe.value) for probe in probes]
        if not any(probe.failure for probe in probes):
            prober.go_on(probes, addresses)
            prober.wait(probes, "connecting to the other nodes", together=True)
        if broken := [f"On {probe.node.host}: {probe.failure}" for probe in probes if probe.failure]:
            return Check("links", "failed", "\n".join(broken))
    finally:
        prober.dismiss(probes)
    blocked = [
        BlockedLinkError(probe.node.host, target.host, port, cause)
        for probe in probes
        for target, (_, port), cause in zip(nodes, addresses, probe.value, strict=True)
        if cause
    ]
    if not blocked:
        return Check("links", "ok", f"each of the {len(nodes)} nodes reaches every other")
    first, *others = blocked
    lines = [f"Nor can {it.source} connect to {it.target} ({it.cause})." for it in others[:MAX_LISTED]]
    more = [f"And {count_of(len(others) - MAX_LISTED, 'more link')}."] * (len(others) > MAX_LISTED)
    return Check("links", "failed", "\n".join([str(first), *lines, *more]))


def _listen_and_connect(link: Link, argument: tuple[str, float]) -> None:
    """Tells its port, then what went wrong at each address, and listens until it is dismissed."""
    ip, timeout_s = argument
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=4096) as server:
        threading.Thread(target=_accept, args=(server,), daemon=True).start()
        addresses = link.call(server.getsockname()[1])
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            causes = list(pool.map(lambda address: _try_connecting(address, timeout_s), addresses))
        link.call(causes)


def _accept(server: socket.socket) -> None:
    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.recv(MESSAGE_BYTES, socket.MSG_WAITALL)
            connection.sendall(b".")

    while True:
        threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()


def _try_connecting(address: tuple[str, int], timeout_s: float) -> str | None:
    try:
        connection = socket.create_connection(address, timeout_s)
    except OSError as error:
        return error.strerror or f"no answer in {timeout_s:.2g} s"
    with connection, contextlib.suppress(OSError):
        connection.sendall(bytes(MESSAGE_BYTES))
        if connection.recv(1):
            return None
    return "it connects, but data does not get through: compare the nodes' MTUs"

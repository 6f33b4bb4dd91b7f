"""Tells a gang's ranks where the others will listen. LightGBM makes the connections itself."""

from __future__ import annotations

import contextlib
import socket
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trialhead.train.backend import BackendConfig
from trialhead.train.lightgbm._ranks import checking_boosters

if TYPE_CHECKING:
    from trialhead._worker.session import Session

_network: tuple[dict[str, Any], socket.socket] | None = None


@dataclass
class LightGBMConfig(BackendConfig):
    """Reserves a port on each worker for LightGBM. The loop gets them from `get_network_params`."""

    def _preloads(self) -> tuple[str, ...]:
        return ("lightgbm", "trialhead.train.lightgbm")

    @contextlib.contextmanager
    def _joined(self, session: Session) -> Iterator[None]:
        global _network
        ranks, host = session.launch.ranks, session.node_ip
        with socket.socket() as placeholder:  # Keeps the port from other gangs while the loop loads its data.
            placeholder.bind(("", 0))  # LightGBM will want it on every interface.
            port = placeholder.getsockname()[1]
            machines = ",".join(session.all_gather("start-up", f"{host}:{port}"))
            params = {"num_machines": ranks.world_size, "local_listen_port": port, "machines": machines}
            _network = params, placeholder
            try:
                with checking_boosters(session):
                    yield
            finally:
                _network = None


def get_network_params() -> dict[str, Any]:
    """Returns the workers' addresses. Add them to LightGBM's parameters, with a parallel `tree_learner`."""
    if _network is None:
        warnings.warn("get_network_params is empty outside the workers of a LightGBMTrainer.", stacklevel=2)
        return {}
    params, placeholder = _network
    placeholder.close()
    return dict(params)

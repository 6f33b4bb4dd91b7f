"""Joins a gang's ranks into an XGBoost collective."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trialhead.train.backend import BackendConfig

if TYPE_CHECKING:
    from trialhead._worker.session import Session

# The collective ends with the process. Shutting it down waits for every rank, which would hide from the
# run that one rank has ended, or failed, while another still reports.
_trackers: list[Any] = []


@dataclass
class XGBoostConfig(BackendConfig):
    """Joins the workers into an XGBoost collective.

    Args:
        xgboost_communicator: Only "rabit" is supported.
    """

    xgboost_communicator: str = "rabit"

    def __post_init__(self) -> None:
        if self.xgboost_communicator != "rabit":
            raise NotImplementedError(f"xgboost_communicator is {self.xgboost_communicator!r}. Use 'rabit'.")

    def _preloads(self) -> tuple[str, ...]:
        return ("xgboost", "trialhead.train.xgboost.callback")

    @contextlib.contextmanager
    def _joined(self, session: Session) -> Iterator[None]:
        from xgboost.collective import CommunicatorContext
        from xgboost.tracker import RabitTracker

        ranks, address = session.launch.ranks, None
        if ranks.world_rank == 0:
            host = session.node_ip
            tracker = RabitTracker(n_workers=ranks.world_size, host_ip=host, sortby="task")
            tracker.start()
            _trackers.append(tracker)
            address = tracker.worker_args()
        address = session.collective("start-up", address)
        # The tracker sorts task names as text, and that must give each worker the rank that it has here.
        CommunicatorContext(**address, dmlc_task_id=f"{ranks.world_rank:08}").__enter__()
        session.collective("start-up")  # No rank may end while another is still connecting to it.
        yield

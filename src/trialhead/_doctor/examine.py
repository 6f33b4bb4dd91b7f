"""All the checks, in order."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from trialhead._doctor.all_reduce import KIND, Seat, check_all_reduce, find_seats
from trialhead._doctor.check import Check
from trialhead._doctor.crew import Crew
from trialhead._doctor.deadline import Deadline
from trialhead._doctor.nodes import check_nodes, without_addresses
from trialhead._doctor.storage import check_storage
from trialhead._model.errors import ClusterConnectionError
from trialhead._model.resources import describe, total
from trialhead._model.units import count_of
from trialhead._setup import init
from trialhead._storage import Storage


def examine(
    address: str | None,
    env_file: str | None,
    storage: Storage,
    storage_is_default: bool,
    num_nodes: int | None,
    deadline: Deadline,
) -> Iterator[Check]:
    joining = f"joining the cluster at {address}" if address else "joining the cluster"
    deadline.begin("cluster", joining, "Check that this is the head's host:port, and `ray status`.")
    try:
        try:
            init.init(address, env_file=env_file, placement_timeout_s=float("inf"), log_to_driver=False)
        except (ClusterConnectionError, RuntimeError) as error:  # Ray raises the latter for another version.
            yield Check("cluster", "failed", str(error))
            return
        with Crew(init.create_engine(), deadline) as crew:
            seats = find_seats(crew, num_nodes) if num_nodes else None  # First, since it may add nodes.
            yield _overview(crew)
            broken = yield from _nodes_and_storage(crew, storage, storage_is_default)
            if isinstance(seats, Check):
                yield seats
            elif seats:
                yield from _all_reduce(crew, seats, broken)
    finally:
        deadline.begin("clean-up", "leaving the cluster")
        init.shutdown()
        deadline.cancel()


def _overview(crew: Crew) -> Check:
    nodes = crew.engine.nodes()
    if crew.engine.forks_here:
        return Check("cluster", "ok", "none is used: runs stay on this machine")
    resources = describe(without_addresses(total(node.resources for node in nodes)))
    growing = ", and an autoscaler may add more" * crew.engine.can_grow
    return Check("cluster", "ok", f"Ray, with {count_of(len(nodes), 'node')}{growing}: {resources}")


def _nodes_and_storage(crew: Crew, storage: Storage, is_default: bool) -> Generator[Check, None, set[str]]:
    """Returns the nodes on which no worker runs."""
    by_node = check_nodes(crew, init.current_settings().env)
    checks = [check for checks in by_node.values() for check in checks]
    broken = {it.node for it in checks if it.node and (it.kind, it.status) == ("worker start", "failed")}
    yield from checks
    working = [node for node in crew.engine.nodes() if node.id in by_node and node.host not in broken]
    yield from check_storage(crew, working, storage, is_default)
    return broken


def _all_reduce(crew: Crew, seats: list[Seat], broken: set[str]) -> Iterator[Check]:
    if hosts := sorted({seat.node.host for seat in seats} & broken):
        yield Check(KIND, "failed", f"Not tried, since no worker runs on {', '.join(hosts)}.")
    else:
        yield from check_all_reduce(crew, seats)

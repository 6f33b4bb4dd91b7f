"""All the checks, in order."""

from __future__ import annotations

from collections.abc import Generator, Iterator

from trialhead._doctor.all_reduce import KIND, RankPlace, check_all_reduce, place_ranks
from trialhead._doctor.check import Check, Deadline
from trialhead._doctor.nodes import check_nodes, without_addresses
from trialhead._doctor.probes import Prober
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
        with Prober(init.create_engine(), deadline) as prober:
            places = place_ranks(prober, num_nodes) if num_nodes else None  # First, since it may add nodes.
            yield _overview(prober)
            broken = yield from _nodes_and_storage(prober, storage, storage_is_default)
            if isinstance(places, Check):
                yield places
            elif places:
                yield from _all_reduce(prober, places, broken)
    finally:
        deadline.begin("clean-up", "leaving the cluster")
        init.shutdown()
        deadline.cancel()


def _overview(prober: Prober) -> Check:
    nodes = prober.engine.nodes()
    if prober.engine.forks_here:
        return Check("cluster", "ok", "none is used: runs stay on this machine")
    resources = describe(without_addresses(total(node.resources for node in nodes)))
    growing = ", and an autoscaler may add more" * prober.engine.can_grow
    return Check("cluster", "ok", f"Ray, with {count_of(len(nodes), 'node')}{growing}: {resources}")


def _nodes_and_storage(
    prober: Prober, storage: Storage, is_default: bool
) -> Generator[Check, None, set[str]]:
    """Returns the nodes on which no worker runs."""
    by_node = check_nodes(prober, init.current_settings().env)
    checks = [check for checks in by_node.values() for check in checks]
    broken = {it.node for it in checks if it.node and (it.kind, it.status) == ("worker start", "failed")}
    yield from checks
    working = [node for node in prober.engine.nodes() if node.id in by_node and node.host not in broken]
    yield from check_storage(prober, working, storage, is_default)
    return broken


def _all_reduce(prober: Prober, places: list[RankPlace], broken: set[str]) -> Iterator[Check]:
    if hosts := sorted({place.node.host for place in places} & broken):
        yield Check(KIND, "failed", f"Not tried, since no worker runs on {', '.join(hosts)}.")
    else:
        yield from check_all_reduce(prober, places)

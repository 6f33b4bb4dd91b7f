"""All the checks, in order."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Generator, Iterator

from trialhead._doctor.all_reduce import KIND, RankPlace, check_all_reduce, place_ranks
from trialhead._doctor.check import Check, Deadline
from trialhead._doctor.nodes import check_nodes, without_addresses
from trialhead._doctor.probes import Prober
from trialhead._doctor.storage import check_storage
from trialhead._model.errors import ClusterConnectionError, TrialheadError
from trialhead._model.resources import Request, Wait, describe, total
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
    is_slurm = address == "slurm" or (not address and "SLURM_JOB_ID" in os.environ)
    fix = "See `scontrol ping`." if is_slurm else "Check that this is the head's host:port, and `ray status`."
    deadline.begin("cluster", joining, fix)
    try:
        try:
            init.init(address, env_file=env_file, placement_timeout_s=float("inf"), log_to_driver=False)
        except (ClusterConnectionError, RuntimeError) as error:  # Ray raises the latter for another version.
            yield Check("cluster", "failed", str(error))
            return
        with Prober(init.create_engine(), deadline) as prober:
            engine = prober.engine
            if engine.job and len(engine.nodes()) > 1 and importlib.util.find_spec("torch"):
                num_nodes = num_nodes or len(engine.nodes())
            places = place_ranks(prober, num_nodes) if num_nodes else None  # First, since it may add nodes.
            yield (not engine.nodes() and not places and _ask_for_a_node(prober)) or _overview(prober)
            if engine.job:
                outlook, is_well = engine.job.outlook()
                yield Check("time limit", "ok" if is_well else "warning", outlook)
            broken = yield from _nodes_and_storage(prober, storage, storage_is_default)
            if isinstance(places, Check):
                yield places
            elif places:
                yield from _all_reduce(prober, places, broken)
    finally:
        deadline.begin("clean-up", "leaving the cluster")
        init.shutdown()
        deadline.cancel()


def _ask_for_a_node(prober: Prober) -> Check | None:
    try:
        answer = prober.reserve(Request(({"CPU": 1.0},)))
    except TrialheadError as error:
        return Check("cluster", "failed", f"Could not get a node. {error}")
    if isinstance(answer, Wait):
        return Check("cluster", "failed", prober.deadline.overdue(f"It still waits for {answer.detail},"))
    return None


def _overview(prober: Prober) -> Check:
    nodes = prober.engine.nodes()
    if prober.engine.forks_here:
        return Check("cluster", "ok", "none is used: runs stay on this machine")
    resources = describe(without_addresses(total(node.resources for node in nodes)))
    growing = (
        ", and more may be asked for" if prober.engine.news else ", and an autoscaler may add more"
    ) * prober.engine.can_grow
    return Check(
        "cluster",
        "ok",
        f"{prober.engine.name.title()}, with {count_of(len(nodes), 'node')}{growing}: {resources}",
    )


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

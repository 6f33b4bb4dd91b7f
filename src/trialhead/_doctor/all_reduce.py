"""A real all-reduce across nodes, which on failure names the node or the pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from trialhead._doctor import rank
from trialhead._doctor.check import Check, format_time
from trialhead._doctor.links import check_links
from trialhead._doctor.probes import Probe, Prober
from trialhead._model.errors import InfeasibleRequestError, TrialheadError
from trialhead._model.resources import Node, Request, Wait
from trialhead._model.units import count_of, format_bytes

KIND = "all-reduce"
RANKS_SHARE = 0.75  # Of the limit: torch's own error says more than our silence.
MAX_ERROR_CHARS = 500
_FIXES = {
    "gloo": "Set GLOO_SOCKET_IFNAME to an interface that every node has and that reaches the others.",
    "nccl": "Set NCCL_SOCKET_IFNAME to an interface that reaches the others, and try NCCL_IB_DISABLE=1. "
    "NCCL_DEBUG=INFO says more.",
}


class RankPlace(NamedTuple):
    node: Node
    gpu: str | None = None


class _Outcome(NamedTuple):
    backend: str | None  # None if a rank failed on its own, before it had to reach any other.
    failure: str | None
    timings: Sequence[rank.Timing] = ()


def place_ranks(prober: Prober, count: int) -> list[RankPlace] | Check:
    """One rank on each node, or two on a single one. GPUs are reserved, and an autoscaler is asked."""
    nodes, ranks, see = prober.engine.nodes(), max(count, 2), f"See `{prober.engine.status_command}`"
    if len(nodes) < count and not prober.engine.can_grow:
        hosts = ", ".join(node.host for node in nodes)
        fix = "Give a cluster's --address." if prober.engine.forks_here else f"{see} for the rest."
        return Check(KIND, "failed", f"--num-nodes is {count}, and there is only {hosts}. {fix}")
    on_gpus = sum(node.resources.get("GPU", 0) >= ranks // count for node in nodes) >= count
    if len(nodes) >= count and not on_gpus:
        chosen = sorted(nodes, key=lambda node: not node.resources.get("CPU"))[:count]
        return [RankPlace(node) for node in chosen] * (ranks // count)
    bundle = {"GPU": 1.0} if on_gpus else {"CPU": 1.0}
    try:
        slots = prober.reserve(Request((bundle,) * ranks, "STRICT_SPREAD" if count > 1 else "STRICT_PACK"))
        by_id = {} if isinstance(slots, Wait) else prober.nodes_once_known([slot.node for slot in slots])
    except InfeasibleRequestError:
        cap = "TRIALHEAD_SLURM_MAX_NODES" if prober.engine.news else "the autoscaler's max_workers"
        fix = f"Lower it, or raise {cap}."
        return Check(KIND, "failed", f"--num-nodes is {count}, and the cluster can't grow to that. {fix}")
    except TrialheadError as error:
        return Check(KIND, "failed", f"Could not get {count_of(count, 'node')}. {error}")
    if isinstance(slots, Wait):
        waited = f"After {prober.deadline.seconds:g} s it still waits for {slots.detail}"
        return Check(KIND, "failed", f"Could not get {count_of(count, 'node')}. {waited}. {see}.")
    return [RankPlace(by_id[slot.node], next(iter(slot.gpu_ids), None)) for slot in slots]


def check_all_reduce(prober: Prober, places: Sequence[RankPlace]) -> Iterator[Check]:
    nodes = list({place.node.id: place.node for place in places}.values())
    if len(nodes) > 1:
        yield (links := check_links(prober, nodes))
        if links.status == "failed":
            yield Check(KIND, "failed", "Not tried, since the nodes don't all reach each other.")
            return
    outcome = _try(prober, places)
    if outcome.backend == "gloo" and places[0].gpu is not None:
        yield Check(
            "GPUs",
            "warning",
            "GPUs are listed, but torch can't use them with NCCL on every node. "
            "Check `nvidia-smi`, and that torch is a CUDA build.",
        )
    if outcome.failure is None:
        yield Check(KIND, "ok", _measured(outcome, places, nodes))
    elif outcome.backend is None:
        yield Check(KIND, "failed", outcome.failure)
    else:
        pairs = pairwise([*places, places[0]]) if len(places) > 2 else ()
        failing = next((pair for pair in pairs if _try(prober, pair).failure), places)
        hosts = " and ".join(dict.fromkeys(place.node.host for place in failing))
        where = f"between {hosts}" if len(nodes) > 1 else f"on {hosts}"
        yield Check(
            KIND, "failed", f"{outcome.backend} fails {where}.\n{outcome.failure}\n{_FIXES[outcome.backend]}"
        )


def _try(prober: Prober, places: Sequence[RankPlace]) -> _Outcome:
    alone = len({place.node.id for place in places}) == 1
    timeout_s = prober.deadline.seconds * RANKS_SHARE
    probes = [
        prober.start(
            node, rank.run, rank.Part(number, len(places), node.ip, alone, gpu, timeout_s), ("torch",)
        )
        for number, (node, gpu) in enumerate(places)
    ]
    try:
        prober.wait(probes, "importing torch", together=True)
        if failure := _first_failure(probes):
            return _Outcome(None, failure)
        backend = "nccl" if all(probe.value.has_gpu for probe in probes) else "gloo"
        meeting = (backend, places[0].node.ip, probes[0].value.port)
        for doing in ("joining the process group", "in the all-reduce"):
            prober.go_on(probes, meeting)
            prober.wait(probes, doing, together=True)
            if failure := _first_failure(probes):
                return _Outcome(backend, failure)
        return _Outcome(backend, None, [probe.value for probe in probes])
    finally:
        prober.dismiss(probes)


def _first_failure(probes: Sequence[Probe]) -> str | None:
    """Later ones usually follow from it."""
    first = min((probe for probe in probes if probe.failure), key=lambda it: it.failed_at, default=None)
    return f"On {first.node.host}: {first.failure}"[:MAX_ERROR_CHARS] if first else None


def _measured(outcome: _Outcome, places: Sequence[RankPlace], nodes: Sequence[Node]) -> str:
    small_s, large_s = map(max, zip(*outcome.timings, strict=True))
    # What each link carries in a ring, which unlike size over time doesn't depend on the number of ranks.
    bandwidth = rank.LARGE_BYTES / large_s * 2 * (len(places) - 1) / len(places)
    return (
        f"{outcome.backend}, {len(places)} ranks on {', '.join(node.host for node in nodes)}: "
        f"the sum is right; latency {format_time(small_s)}, bandwidth {format_bytes(bandwidth)}/s"
    )

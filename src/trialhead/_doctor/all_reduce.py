"""A real all-reduce across nodes, which on failure names the node or the pair."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from trialhead._doctor import rank
from trialhead._doctor.check import Check, format_time
from trialhead._doctor.crew import Crew, Errand
from trialhead._doctor.links import check_links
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


class Seat(NamedTuple):
    node: Node
    gpu: str | None = None


class _Outcome(NamedTuple):
    backend: str | None  # None if a rank failed on its own, before it had to reach any other.
    failure: str | None
    timings: Sequence[rank.Timing] = ()


def find_seats(crew: Crew, count: int) -> list[Seat] | Check:
    """One rank on each node, or two on a single one. GPUs are reserved, and an autoscaler is asked."""
    nodes, ranks = crew.engine.nodes(), max(count, 2)
    if len(nodes) < count and not crew.engine.can_grow:
        hosts = ", ".join(node.host for node in nodes)
        fix = "Give a cluster's --address." if crew.engine.forks_here else "See `ray status` for the rest."
        return Check(KIND, "failed", f"--num-nodes is {count}, and there is only {hosts}. {fix}")
    on_gpus = sum(node.resources.get("GPU", 0) >= ranks // count for node in nodes) >= count
    if len(nodes) >= count and not on_gpus:
        chosen = sorted(nodes, key=lambda node: not node.resources.get("CPU"))[:count]
        return [Seat(node) for node in chosen] * (ranks // count)
    bundle = {"GPU": 1.0} if on_gpus else {"CPU": 1.0}
    try:
        slots = crew.reserve(Request((bundle,) * ranks, "STRICT_SPREAD" if count > 1 else "STRICT_PACK"))
        by_id = {} if isinstance(slots, Wait) else crew.nodes_once_known([slot.node for slot in slots])
    except InfeasibleRequestError:
        fix = "Lower it, or raise the autoscaler's max_workers."
        return Check(KIND, "failed", f"--num-nodes is {count}, and the cluster can't grow to that. {fix}")
    except TrialheadError as error:
        return Check(KIND, "failed", f"Could not get {count_of(count, 'node')}. {error}")
    if isinstance(slots, Wait):
        waited = f"After {crew.deadline.seconds:g} s it still waits for {slots.detail}"
        return Check(KIND, "failed", f"Could not get {count_of(count, 'node')}. {waited}. See `ray status`.")
    return [Seat(by_id[slot.node], next(iter(slot.gpu_ids), None)) for slot in slots]


def check_all_reduce(crew: Crew, seats: Sequence[Seat]) -> Iterator[Check]:
    nodes = list({seat.node.id: seat.node for seat in seats}.values())
    if len(nodes) > 1:
        yield (links := check_links(crew, nodes))
        if links.status == "failed":
            yield Check(KIND, "failed", "Not tried, since the nodes don't all reach each other.")
            return
    outcome = _try(crew, seats)
    if outcome.backend == "gloo" and seats[0].gpu is not None:
        yield Check(
            "GPUs",
            "warning",
            "GPUs are listed, but torch can't use them with NCCL on every node. "
            "Check `nvidia-smi`, and that torch is a CUDA build.",
        )
    if outcome.failure is None:
        yield Check(KIND, "ok", _measured(outcome, seats, nodes))
    elif outcome.backend is None:
        yield Check(KIND, "failed", outcome.failure)
    else:
        pairs = pairwise([*seats, seats[0]]) if len(seats) > 2 else ()
        culprits = next((pair for pair in pairs if _try(crew, pair).failure), seats)
        hosts = " and ".join(dict.fromkeys(seat.node.host for seat in culprits))
        where = f"between {hosts}" if len(nodes) > 1 else f"on {hosts}"
        yield Check(
            KIND, "failed", f"{outcome.backend} fails {where}.\n{outcome.failure}\n{_FIXES[outcome.backend]}"
        )


def _try(crew: Crew, seats: Sequence[Seat]) -> _Outcome:
    alone = len({seat.node.id for seat in seats}) == 1
    timeout_s = crew.deadline.seconds * RANKS_SHARE
    errands = [
        crew.start(node, rank.run, rank.Part(number, len(seats), node.ip, alone, gpu, timeout_s), ("torch",))
        for number, (node, gpu) in enumerate(seats)
    ]
    try:
        crew.wait(errands, "importing torch", together=True)
        if failure := _first_failure(errands):
            return _Outcome(None, failure)
        backend = "nccl" if all(errand.value.has_gpu for errand in errands) else "gloo"
        meeting = (backend, seats[0].node.ip, errands[0].value.port)
        for doing in ("joining the process group", "in the all-reduce"):
            crew.go_on(errands, meeting)
            crew.wait(errands, doing, together=True)
            if failure := _first_failure(errands):
                return _Outcome(backend, failure)
        return _Outcome(backend, None, [errand.value for errand in errands])
    finally:
        crew.dismiss(errands)


def _first_failure(errands: Sequence[Errand]) -> str | None:
    """Later ones usually follow from it."""
    first = min((errand for errand in errands if errand.failure), key=lambda it: it.failed_at, default=None)
    return f"On {first.node.host}: {first.failure}"[:MAX_ERROR_CHARS] if first else None


def _measured(outcome: _Outcome, seats: Sequence[Seat], nodes: Sequence[Node]) -> str:
    small_s, large_s = map(max, zip(*outcome.timings, strict=True))
    # What each link carries in a ring, which unlike size over time doesn't depend on the number of ranks.
    bandwidth = rank.LARGE_BYTES / large_s * 2 * (len(seats) - 1) / len(seats)
    return (
        f"{outcome.backend}, {len(seats)} ranks on {', '.join(node.host for node in nodes)}: "
        f"the sum is right; latency {format_time(small_s)}, bandwidth {format_bytes(bandwidth)}/s"
    )

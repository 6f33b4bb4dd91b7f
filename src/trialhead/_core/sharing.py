"""Who may take what next, when several runs share one machine. Each run decides from the claims of all.

The run with the smallest share goes first (Ghodsi et al., "Dominant Resource Fairness", 2011), and of equals,
the one that has waited longest. What it waits for is set aside as it comes free, so a gang can't starve.
A run with no job at work may start one whatever the CPUs and memory, but never on a GPU that is taken,
nor beside a job that needs all of the memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from trialhead._core.pool import UNIT
from trialhead._model.resources import Resources, Slot, total

GpuShares = dict[str, int]  # By GPU, in ten-thousandths of it.
_MAX_JOBS_SET_ASIDE = 16


class Limit(Struct, frozen=True):
    """CPUs or memory that a run draws on. Runs compete as far as their scopes overlap."""

    resource: str
    scope: frozenset[str]  # Cores, a control group, or the whole machine.
    size: float


class Want(Struct, frozen=True, omit_defaults=True):
    resources: Resources = {}
    gpus: tuple[int, ...] = ()  # A share for each GPU that it needs.
    needs_memory: bool = False  # Memory ran out before, so even the run's only job waits for it.
    is_alone: bool = False  # It needs all of the memory, so no other run may work beside it.


class Claim(Struct, frozen=True, omit_defaults=True):
    """What one run holds and waits for. GPUs have the names that all runs know them by."""

    id: str
    name: str = ""
    pid: int = 0
    limits: tuple[Limit, ...] = ()
    gpus: dict[str, int] = {}  # Those that it may use, with the bytes that outsiders use on each.
    used: Resources = {}
    recent_memory: int = 0  # The most that its jobs were seen to use in the last few seconds.
    running: GpuShares = {}  # Held by jobs that will end by themselves.
    parked: GpuShares = {}  # Held by jobs that can't go on until one of `wants` is granted.
    lent: GpuShares = {}  # Likewise, but the run's own jobs may use them.
    is_working: bool = False  # It has a job that is not parked.
    is_alone: bool = False  # One of those was granted with `Want.is_alone`.
    wants: tuple[Want, ...] = ()  # Only those that would start if it had the machine to itself.
    since: float = 0.0  # When it began to wait, or last gave something back.
    is_responding: bool = True
    slots: tuple[Slot, ...] = ()  # All that the runs of a Slurm job with several nodes tell each other.


class Refusal(Struct, frozen=True):
    resource: str
    runs: tuple[Claim, ...]  # Those that hold it, or else those that go first.
    is_held: bool = True


def decide(me: Claim, want: Want, others: Sequence[Claim]) -> tuple[str, ...] | Refusal:
    """A GPU for each of `want.gpus`, or why the run must wait."""
    if isinstance(answer := _fit(me, want, others), Refusal) or not others:
        return answer
    planned, ahead = _after_those_ahead(me, others)
    if isinstance(answer := _fit(me, want, planned), Refusal):
        competing = {run.id for run in answer.runs}
        return Refusal(answer.resource, tuple(run for run in ahead if run.id in competing), is_held=False)
    return answer


def may_keep(me: Claim, want: Want, gpus: Sequence[str], others: Sequence[Claim]) -> bool:
    """Whether a run that has just given back these GPUs, and the rest of `want`, may have them again."""
    planned = _after_those_ahead(me, others)[0]
    return fits_again(me, _shares(gpus, want), planned) and not _shortage(me, want, planned)


def fits_again(me: Claim, shares: GpuShares, others: Sequence[Claim]) -> bool:
    load = _load(me, others)
    return all(load[gpu] + share <= UNIT for gpu, share in shares.items())


def gpus_held_by(run: Claim) -> set[str]:
    return {*run.running, *run.parked, *run.lent}


def must_give_way(me: Claim, others: Sequence[Claim]) -> bool:
    """Whether runs each hold GPUs that the others wait for, and this is the one to let go."""
    stuck = [run for run in (me, *others) if (run.parked or run.lent) and run.wants and not run.is_working]
    while free := next((run for run in stuck if _can_go_on(run, stuck)), None):
        stuck.remove(free)
    in_the_way = [
        run
        for run in stuck
        if any(other is not run and other.gpus.keys() & gpus_held_by(run) for other in stuck)
    ]
    return bool(in_the_way) and max(in_the_way, key=lambda run: (run.since, run.id)) is me


def unresponsive(claim: Claim) -> Claim:
    """A run that is suspended keeps what it holds, for who knows how long, and loses its place in line."""
    parked = Counter(claim.running) + Counter(claim.parked)
    return replace(claim, running={}, parked=dict(parked), wants=(), is_alone=False, is_responding=False)


def overlap(limit: Limit, run: Claim) -> float:
    """How much of what the run uses counts against the limit, from 0 to 1."""
    alike = (its.scope for its in run.limits if its.resource == limit.resource)
    return max((len(scope & limit.scope) / len(scope) for scope in alike), default=0.0)


def _rank(run: Claim) -> tuple[float, float, str]:
    shares = [run.used.get(limit.resource, 0) / limit.size for limit in run.limits if run.is_working]
    return max(0, *shares, sum(run.running.values()) / UNIT / (len(run.gpus) or 1)), run.since, run.id


def _after_those_ahead(me: Claim, others: Sequence[Claim]) -> tuple[list[Claim], list[Claim]]:
    """The others as they will be once those that go first have had their turn, and those that do."""
    planned, my_rank = {run.id: run for run in others}, _rank(me)
    ahead = sorted((run for run in others if run.wants and _rank(run) < my_rank), key=_rank)
    for run in ahead:
        rest = [me, *(other for other in planned.values() if other.id != run.id)]
        planned[run.id] = _after_its_turn(run, rest, my_rank)
    return list(planned.values()), ahead


def _after_its_turn(run: Claim, rest: Sequence[Claim], until: tuple[float, float, str]) -> Claim:
    for want in run.wants:
        if (gpus := _pack(run, want, _load(run, rest), rest)) is not None:
            run = _granted(run, want, gpus)
            # Many GPUs may come free at once, and they must not go to whichever run wakes first.
            for _ in range(_MAX_JOBS_SET_ASIDE):
                if _rank(run) > until or isinstance(more := _fit(run, want, rest), Refusal):
                    break
                run = _granted(run, want, more)
            return run
        if (gpus := _nearest_to_free(run, want, rest)) is not None:
            return _granted(run, Want(gpus=want.gpus), gpus)  # Its CPUs can work in the meantime.
    return run


def _granted(run: Claim, want: Want, gpus: Sequence[str]) -> Claim:
    running = dict(Counter(run.running) + _shares(gpus, want))
    used = total((run.used, want.resources))
    return replace(run, used=used, running=running, is_working=True, is_alone=run.is_alone or want.is_alone)


def _fit(run: Claim, want: Want, others: Sequence[Claim]) -> tuple[str, ...] | Refusal:
    gpus = _pack(run, want, _load(run, others), others) if want.gpus else ()
    if gpus is None:
        holders = (it for it in others if run.gpus.keys() & gpus_held_by(it))
        return Refusal("GPU", tuple(holders))
    return _shortage(run, want, others) or gpus


def _shortage(run: Claim, want: Want, others: Sequence[Claim]) -> Refusal | None:
    for limit in run.limits:
        name, is_memory = limit.resource, limit.resource == "memory"
        asked = want.resources.get(name, 0)
        if is_memory:
            rivals = (it for it in others if it.is_alone or (want.is_alone and it.is_working))
            if in_the_way := tuple(it for it in rivals if overlap(limit, it)):
                return Refusal(name, in_the_way)
        # Every job uses memory, whether or not it asks for any.
        if (asked or is_memory) and (run.is_working or (is_memory and want.needs_memory)):
            theirs = [overlap(limit, other) * other.used.get(name, 0) for other in others]
            if any(theirs) and sum(theirs) + run.used.get(name, 0) + asked > limit.size + 1e-3:
                return Refusal(name, tuple(other for other, part in zip(others, theirs, strict=True) if part))
    return None


def _can_go_on(run: Claim, stuck: Sequence[Claim]) -> bool:
    fixed = _fixed_load(run, [other for other in stuck if other is not run])
    return any(_pack(run, want, fixed) is not None for want in run.wants)


def _pack(run: Claim, want: Want, load: Counter[str], others: Sequence[Claim] = ()) -> tuple[str, ...] | None:
    """Outsiders' GPUs come last. First is the fullest, so whole ones stay whole, then one few can see."""
    seen_by = Counter(gpu for other in others for gpu in other.gpus)
    return _assign(run, want, load, lambda gpu, added: (run.gpus[gpu], -load[gpu] - added, seen_by[gpu]))


def _nearest_to_free(run: Claim, want: Want, others: Sequence[Claim]) -> tuple[str, ...] | None:
    """The GPUs to wait for. None if the end of every running job would not be enough."""
    load, fixed = _load(run, others), _fixed_load(run, others)
    return _assign(run, want, fixed, lambda gpu, added: (load[gpu] + added,)) or _pack(run, want, fixed)


def _assign(
    run: Claim, want: Want, load: Counter[str], order: Callable[[str, int], tuple[int, ...]]
) -> tuple[str, ...] | None:
    added: Counter[str] = Counter()
    chosen: dict[int, str] = {}
    for index, share in sorted(enumerate(want.gpus), key=lambda each: -each[1]):
        roomy = [gpu for gpu in run.gpus if load[gpu] + added[gpu] + share <= UNIT]
        if not roomy:
            return None
        chosen[index] = min(roomy, key=lambda gpu: order(gpu, added[gpu]))
        added[chosen[index]] += share
    return tuple(chosen[index] for index in range(len(chosen)))


def _load(run: Claim, others: Sequence[Claim]) -> Counter[str]:
    return _fixed_load(run, others) + _summed(each.running for each in (run, *others))


def _fixed_load(run: Claim, others: Sequence[Claim]) -> Counter[str]:
    return _summed((run.parked, *(part for other in others for part in (other.parked, other.lent))))


def _shares(gpus: Sequence[str], want: Want) -> Counter[str]:
    return _summed({gpu: share} for gpu, share in zip(gpus, want.gpus, strict=True))


def _summed(parts: Iterable[Mapping[str, int]]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for part in filter(None, parts):
        summed.update(part)
    return summed

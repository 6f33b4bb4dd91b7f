"""The part of this machine that a run draws on: its cores and control groups, or the grant of a trial."""

from __future__ import annotations

import os

import msgspec
from msgspec.structs import replace

from trialhead._core.sharing import Limit
from trialhead._engines.machine import cpu_count
from trialhead._engines.settings import EngineSettings
from trialhead._model.resources import GRANT_VARIABLE, Grant, Node
from trialhead._os import cgroups

MACHINE = frozenset(("machine",))


def enclosing_grant() -> Grant | None:
    """That of the trial which this process descends from."""
    text = os.environ.get(GRANT_VARIABLE)
    try:
        return msgspec.json.decode(text, type=Grant) if text else None
    except msgspec.DecodeError:
        raise ValueError(
            f"{GRANT_VARIABLE} is {text!r}. Unset it: trialhead sets it for its trials."
        ) from None


def narrow_to(grant: Grant, node: Node, settings: EngineSettings) -> Node:
    """The trial's part of the machine, where `init` has not declared another. Part of a GPU counts as one."""
    resources = {name: amount for name, amount in (grant.resources | node.resources).items() if name != "GPU"}
    if settings.num_cpus is None:
        resources["CPU"] = max(1.0, grant.resources.get("CPU", 0))
    if settings.memory is None and "memory" in grant.resources:
        resources["memory"] = grant.resources["memory"]
    gpus = node.gpu_ids
    if settings.num_gpus is None:
        gpus = tuple(gpu for gpu in grant.gpu_ids if gpu in gpus) or grant.gpu_ids
    return replace(node, resources=resources | ({"GPU": float(len(gpus))} if gpus else {}), gpu_ids=gpus)


def limits_of_machine() -> tuple[Limit, ...]:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(cpu_count())
    limits = [
        Limit("CPU", frozenset(map(str, cores)), len(cores)),
        Limit("memory", MACHINE, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
    ]
    if (quota := cpu_count()) < len(cores):
        limits.append(Limit("CPU", _inode_of("/proc/self/ns/cgroup", f"quota {quota}"), quota))
    limits += [Limit("memory", _inode_of(it.folder, "group"), it.limit) for it in cgroups.memory_groups()]
    return tuple(limits)


def _inode_of(path: str, kind: str) -> frozenset[str]:
    """Every container sees its own control group under the same path."""
    return frozenset((f"{kind} {os.stat(path).st_ino if os.path.exists(path) else ''}",))


def limits_within(node: Node) -> tuple[Limit, ...]:
    return tuple(Limit(name, MACHINE, max(1, node.resources[name])) for name in ("CPU", "memory"))

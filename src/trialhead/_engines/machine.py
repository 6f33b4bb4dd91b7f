"""What this machine has, within the limits of its container."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from itertools import takewhile

from trialhead._engines.settings import EngineSettings
from trialhead._model.resources import ACCELERATOR_LABEL, LOCAL_NODE, Node
from trialhead._os import cgroups
from trialhead._os.gpus import VISIBLE_DEVICES, Gpu, gpu_named, read_gpus, usable_gpus


def describe_machine(settings: EngineSettings) -> Node:
    env = {**os.environ, **settings.env}
    found = [] if settings.num_gpus == 0 else read_gpus()
    gpu_ids = _visible_gpus(found, env, settings.num_gpus)
    resources = {
        "CPU": float(cpu_count() if settings.num_cpus is None else settings.num_cpus),
        "memory": float(settings.memory or total_memory()),
        **({"GPU": float(len(gpu_ids))} if gpu_ids else {}),
        **settings.resources,
    }
    model = (gpu_named(gpu_ids[0], found, env) or found[0]).model if gpu_ids and found else ""
    labels = {ACCELERATOR_LABEL: model} if model else {}
    return Node(
        LOCAL_NODE, socket.gethostname(), resources, gpu_ids=tuple(gpu_ids), labels=labels | settings.labels
    )


def cpu_count() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cgroups.cpu_quota() or allowed)))


def total_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(group.limit for group in cgroups.memory_groups())])


def _visible_gpus(found: Sequence[Gpu], env: Mapping[str, str], wanted: int | None) -> list[str]:
    """Their names. `wanted` may be more than were found, as in a test, but not more than a variable shows."""
    is_nvidia = bool(found) and found[0].maker == "nvidia"
    variable = next((name for name in VISIBLE_DEVICES[is_nvidia:] if name in env), None)
    if variable is None:
        return [str(index) for index in range(len(usable_gpus(found, env)) if wanted is None else wanted)]
    names = [name for name in map(str.strip, env[variable].split(",")) if name]
    # As in CUDA, the list ends at the first entry that can't be a GPU. MIG instances are taken on trust.
    named = list(dict.fromkeys(takewhile(lambda name: name != "NoDevFiles" and name[0] != "-", names)))
    if wanted is None:
        return list(
            takewhile(lambda it: gpu_named(it, found, env) or (found and it.startswith("MIG-")), named)
        )
    if wanted > len(named):
        raise ValueError(
            f"num_gpus={wanted}, but {variable}={env[variable]!r} shows only {len(named)}. "
            "Lower num_gpus, or change the variable."
        )
    return named[:wanted]

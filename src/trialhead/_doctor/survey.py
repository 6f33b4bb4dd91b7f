"""What a process can see of its machine. It runs on each node, and in the driver for comparison."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import re
import resource
import shutil
import sys
from collections.abc import Collection, Mapping

import psutil
from msgspec import Struct

from trialhead._model.resources import ProcessMemory
from trialhead._model.version import VERSION
from trialhead._os import cgroups

PACKAGES = (
    *("ray", "torch", "numpy", "cloudpickle", "msgspec", "pandas", "pyarrow", "scipy", "scikit-learn"),
    *("obstore", "botocore", "transformers", "lightning", "xgboost", "lightgbm"),
)
PROCESSES_SHOWN = 3
# Those that change how training, storage or downloads behave. A GPU's visibility is each node's own affair.
_TELLING = re.compile(
    r"(NCCL|GLOO|TORCH|PYTORCH|CUDA(?!_VISIBLE)|FI|UCX|LD|AWS|GOOGLE|AZURE|HF|WANDB|MLFLOW)_|(?i:(https?|no)_proxy)$"
)


class Survey(Struct, frozen=True):
    python: str
    executable: str
    packages: dict[str, str]
    variables: dict[str, bytes]  # Digests: the values may be secrets, so they never leave their node.
    free_memory: int
    shared_memory: tuple[int, int] | None  # Size and free space of /dev/shm.
    open_files: int
    largest: tuple[ProcessMemory, ...]


def digests(environment: Mapping[str, str], also: Collection[str]) -> dict[str, bytes]:
    return {
        name: hashlib.sha256(os.fsencode(value)).digest()
        for name, value in environment.items()
        if name in also or _TELLING.match(name)
    }


def survey(link: object, variables: Collection[str]) -> Survey:
    packages = {"trialhead": VERSION}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            packages[name] = importlib.metadata.version(name)
    shm = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
    in_container = (group.limit - group.used() for group in cgroups.memory_groups())
    return Survey(
        platform.python_version(),
        sys.executable,
        packages,
        digests(os.environ, variables),
        max(0, min([psutil.virtual_memory().available, *in_container])),
        shm and (shm.total, shm.free),
        resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        _largest_processes(),
    )


def _largest_processes() -> tuple[ProcessMemory, ...]:
    """By name only, since a command line may hold a secret."""
    found = (process.info for process in psutil.process_iter(["pid", "name", "memory_info"]))
    sized = [
        ProcessMemory(it["pid"], it["name"] or "?", it["memory_info"].rss)
        for it in found
        if it["memory_info"]
    ]
    return tuple(sorted(sized, key=lambda process: -process.size)[:PROCESSES_SHOWN])

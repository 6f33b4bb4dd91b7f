"""What a job asks for, what a node has, and what was granted."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct

from trialhead._model.units import format_amount

Resources = dict[str, float]
Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
ACCELERATOR_LABEL = "ray.io/accelerator-type"
_SPELLINGS = {"cpu": "CPU", "gpu": "GPU"}
GRANT_VARIABLE = "TRIALHEAD_GRANT"  # Holds a `Grant` as JSON.
LOCAL_NODE = "local"  # The id of the driver's own machine, in a run that uses no cluster.


class Request(Struct, frozen=True, omit_defaults=True):
    """Bundles that are granted all or nothing. Each runs one worker, except the spare ones at the end."""

    bundles: tuple[Resources, ...]
    strategy: Strategy = "PACK"
    spare: int = 0  # Held for the job's own children.
    at_least: int | None = None  # An elastic job starts with as many bundles as fit, down to this.
    labels: tuple[dict[str, str], ...] = ()  # What each bundle's node must carry; empty for any node.

    def first(self, count: int) -> Request:
        return Request(self.bundles[:count], self.strategy, labels=self.labels[:count])

    def smallest(self) -> Request:
        return self if self.at_least is None else self.first(self.at_least)

    def __str__(self) -> str:
        if len(self.bundles) > 1 and all(bundle == self.bundles[0] for bundle in self.bundles):
            return f"{len(self.bundles)} x ({describe(self.bundles[0])})"
        return " + ".join(map(describe, self.bundles))


class Node(Struct, frozen=True, omit_defaults=True):
    id: str
    host: str
    resources: Resources
    ip: str = "127.0.0.1"
    gpu_ids: tuple[str, ...] = ()  # As CUDA_VISIBLE_DEVICES names them.
    labels: dict[str, str] = {}

    @property
    def is_remote(self) -> bool:
        """Whether it belongs to a cluster, and so may differ from the driver's machine."""
        return self.id != LOCAL_NODE


class Slot(Struct, frozen=True, omit_defaults=True):
    """One granted bundle."""

    node: str
    resources: Resources
    gpu_ids: tuple[str, ...] = ()


class Grant(Struct, frozen=True):
    """What one rank was given. A run that a subprocess of it starts stays within this."""

    id: str
    resources: Resources
    gpu_ids: tuple[str, ...]


class Wait(Struct, frozen=True, omit_defaults=True):
    """Why a request is not granted yet."""

    kind: Literal[
        "resources",
        "memory",
        "concurrency",
        "scheduler",
        "gang",
        "placement",
        "autoscaler",
        "queue",
        "cluster",
        "start",
        "retry",
        "files",
        "shared",
        "user",
    ]
    detail: str


class ProcessMemory(Struct, frozen=True):
    pid: int
    name: str
    size: int


def total(bundles: Iterable[Mapping[str, float]]) -> Resources:
    summed: Resources = {}
    for bundle in bundles:
        for name, amount in bundle.items():
            summed[name] = round(summed.get(name, 0.0) + amount, 4)
    return summed


def describe(resources: Mapping[str, float]) -> str:
    return ", ".join(format_amount(name, amount) for name, amount in resources.items() if amount) or "nothing"


def read_bundle(asked: Any, setting: str) -> Resources:
    """Checks a request as users write it. `setting` is where they wrote it."""
    if not isinstance(asked, Mapping):
        raise TypeError(f'{setting} got {asked!r}. Give a dict such as {{"cpu": 2, "gpu": 0.5}}.')
    items = [(name, amount) for name, amount in asked.items() if name != "custom_resources"]
    bundle: Resources = {}
    for name, amount in (*items, *(asked.get("custom_resources") or {}).items()):
        name = _SPELLINGS.get(name, name)
        is_number = isinstance(amount, numbers.Real) and not isinstance(amount, bool)
        if not isinstance(name, str) or not is_number or not 0 <= amount < math.inf or 0 < amount < 1e-4:
            raise ValueError(
                f"{setting} asks for {amount!r} of {name!r}. Give 0, or a number from 0.0001 up."
            )
        if name in bundle:
            raise ValueError(f"{setting} names {name} twice, in {dict(asked)}. Keep one.")
        if name == "GPU" and amount > 1 and amount % 1:
            raise ValueError(f"{setting} asks for {amount} GPU. Give a fraction of one GPU, or whole GPUs.")
        bundle[name] = float(amount)
    return {name: amount for name, amount in bundle.items() if amount}

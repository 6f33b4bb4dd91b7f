"""The optional settings of an RL run. Each is checked as it is made."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from trialhead._model.checks import check_count, check_type
from trialhead.rl._checks import check_number, check_texts


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Trains low-rank adapters in place of the weights.

    Args:
        rank: The adapters' rank.
        alpha: Their output is scaled by `alpha / rank`.
        target_modules: The names of the layers to adapt. By default, every linear layer but the last.
        adapter: The folder or hub name of a PEFT adapter to go on training. It has its own rank, alpha and
            layers, and the model with it is the KL reference.
    """

    rank: int = 16
    alpha: float = 32
    target_modules: Sequence[str] | None = None
    adapter: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_count("rank", self.rank)
        check_number("alpha", self.alpha, above=True)
        if self.target_modules is not None:
            check_texts("target_modules", self.target_modules)
        check_type("adapter", self.adapter, (str, os.PathLike), "the folder or hub name of a PEFT adapter")
        if self.adapter is not None:
            for name in ("rank", "alpha", "target_modules"):
                if (value := getattr(self, name)) != getattr(LoRA, name):
                    raise ValueError(f"{name} is {value!r}, but a stored adapter has its own. Drop {name}.")


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Plays `eval_dataset` before the first step, every so many steps, and for every checkpoint.

    Args:
        every: The steps between evaluations.
        samples: The n of pass@n.
        temperature: By default greedy for one sample, and the algorithm's for more.
        stop_at: Training ends once the mean reward is at least this.
    """

    every: int = 5
    samples: int = 1
    temperature: float | None = None
    stop_at: float | None = None

    def __post_init__(self) -> None:
        check_count("every", self.every)
        check_count("samples", self.samples)
        if self.temperature is not None:
            check_number("temperature", self.temperature)
        if self.stop_at is not None:
            check_number("stop_at", self.stop_at, least=float("-inf"))


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """Limits on the processes that run a worker's rewards or environments. They contain faults, not attacks.

    Args:
        timeout_s: For each call.
        max_memory: The bytes that they may add, all together. Past that, the largest is killed.
        processes: How many run at once. By default 1 for a reward function and 64 for environments.
    """

    timeout_s: float = 60.0
    max_memory: int = 4 << 30
    processes: int | None = None

    def __post_init__(self) -> None:
        check_number("timeout_s", self.timeout_s, above=True)
        check_number("max_memory", self.max_memory, above=True)
        if self.processes is not None:
            check_count("processes", self.processes)

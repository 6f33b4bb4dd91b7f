"""Everything that the gang's workers are told."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct

from trialhead.rl._envs.task import Task
from trialhead.rl._rows import Row
from trialhead.rl.algorithms import Algorithm
from trialhead.rl.config import Evaluation, LoRA, Sandbox
from trialhead.rl.generation import VLLM, Generator

# A rollout worker waits out whole updates and checkpoints. A dead rank is noticed by the runtime, at once.
COLLECTIVE_TIMEOUT_S = 24 * 3600


class Device(NamedTuple):
    """What a worker computes on."""

    kind: str  # "GPU" or "CPU".
    dtype: str
    memory: float | None  # What it may use, if that is known.


class RunSpec(Struct, frozen=True, kw_only=True):
    model: str
    revision: str | None
    rows: list[Row]
    eval_rows: list[Row]
    task: Task
    algorithm: Algorithm
    evaluation: Evaluation
    sandbox: Sandbox
    lora: LoRA | None
    generator: VLLM | Callable[[Any, Any], Generator] | None
    chat_template: str | None
    learners: int
    rollout_workers: int
    learner_backend: str
    weights_backend: str
    sharded: bool
    dtype: str
    max_staleness: int
    max_prompt_tokens: int | None
    drop_long_prompts: bool
    micro_batch_tokens: int
    gradient_checkpointing: bool
    generation_batch_size: int
    generation_cache_tokens: int | None = None  # The most that the built-in sampler caches, over all rows.
    checkpoint_every: int
    max_episode_bytes: int
    measure_kl: bool
    seed: int
    gpu_shares: tuple[float, float]  # Of a learner, and of a worker that samples.
    worker_memory: float | None
    automatic: frozenset[str]  # The settings that the user left for planning to choose.
    planned_for: tuple[Device, Device] | None = None
    plan_text: str = ""

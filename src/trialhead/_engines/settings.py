"""What `trialhead.init` was told."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class EngineSettings(Struct, frozen=True):
    address: str | None = None
    num_cpus: float | None = None
    num_gpus: int | None = None
    memory: int | None = None
    resources: dict[str, float] = {}
    labels: dict[str, str] = {}
    env: dict[str, str] = {}  # For every worker. May hold secrets, so it is never journalled.
    runtime_env: dict[str, Any] = {}
    placement_timeout_s: float = 180.0
    worker_start_timeout_s: float = 600.0
    log_to_driver: bool = True
    temp_dir: str | None = None
    uses_allocation: bool = False  # This process is in a Slurm job, and was not told to ignore that.
    slurm_options: dict[str, str | None] = {}  # For the jobs that are asked for, by their long names.
    max_nodes: int = 0
    asks_for_nodes: bool = False  # Even from inside a job.
    ray_options: dict[str, Any] = {}  # Passed on to `ray.init` on a cluster.

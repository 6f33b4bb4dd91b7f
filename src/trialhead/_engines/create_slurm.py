"""Puts the engine together inside a Slurm job, or on a login node."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Mapping

from trialhead._engines.allocators.slurm.allocation import AllocationAllocator, OneNodeAllocator
from trialhead._engines.allocators.slurm.base import SlurmAllocator
from trialhead._engines.launchers.agent.launcher import AgentLauncher
from trialhead._engines.launchers.fork.launcher import ForkLauncher
from trialhead._engines.launchers.fork.memory import SPARE_SHARE
from trialhead._engines.machine import describe_machine
from trialhead._engines.protocol import Engine
from trialhead._engines.settings import EngineSettings
from trialhead._engines.slurm import client, grant
from trialhead._engines.slurm.job import SlurmJob, enclosing_job
from trialhead._engines.transports.slurm.transport import SrunTransport
from trialhead._model.errors import SlurmError
from trialhead._model.resources import Grant, Resources

_SPECIAL_STEPS = 0xFFFFFFF0  # From here up: a batch script, an adopted ssh session, salloc's shell.


def slurm_engine(settings: EngineSettings) -> Engine | None:
    """None where the variables are those of a job that has ended."""
    env = os.environ
    try:
        job = enclosing_job() if "SLURM_JOB_ID" in env else None
    except SlurmError as error:
        # A job of several nodes should not leave most of them idle only because the controller is away.
        if settings.address or (client.is_unreachable(error.said) and env.get("SLURM_JOB_NUM_NODES") != "1"):
            raise
        return _without_slurm(settings, error)
    if settings.address and (job is None or settings.asks_for_nodes):
        from trialhead._engines.allocators.slurm.queue import QueueAllocator

        transport = SrunTransport(settings)
        return _over_srun(QueueAllocator(transport, settings), transport, SlurmJob(job) if job else None)
    if job is None:
        warnings.warn(
            f"Slurm job {env['SLURM_JOB_ID']} has ended, so runs stay on this machine.", stacklevel=1
        )
        return None
    here, grants = env.get("SLURMD_NODENAME"), job.grants
    tasks = _tasks_of_step(env)
    if tasks and not job.components:
        hosts = client.expand_hosts(env["SLURM_STEP_NODELIST"])
        grants = {host: grants[host] for host in hosts if host in grants} or grants
    declares = settings.resources or settings.labels or (settings.num_cpus, settings.num_gpus) != (None, None)
    # One of several tasks may be bound to its part of the node. Only a new step has all of it.
    is_alone = tasks == 1 or (not tasks and len(grants) == 1 and env.get("SLURM_STEP_NUM_TASKS", "1") == "1")
    if not declares and not (is_alone and here in grants):
        transport, batch = SrunTransport(settings), SlurmJob(job, has_steps=True)
        return _over_srun(AllocationAllocator(transport, settings, batch, grants), transport, batch)
    advice = ""
    if len(job.grants) > 1:
        why = "init() was given this machine's capacity" if declares else "srun started it as one task"
        fix = "Leave that out" if declares else "Start it without srun"
        advice = f"This run uses 1 of the {len(job.grants)} nodes of Slurm job {job.id}, since {why}. {fix}."
    return _on_this_node(
        settings, grants.get(here or "", {}), client.config().manages_gpus, SlurmJob(job, advice)
    )


def leave_unless_first_task() -> None:
    """Where srun starts the script once for each task, the first drives, and uses what all were given."""
    if _tasks_of_step(os.environ) > 1 and (task := os.environ.get("SLURM_PROCID", "0")) != "0":
        if task == "1":
            count = os.environ["SLURM_STEP_NUM_TASKS"]
            print(
                f"srun started this script {count} times. Task 0 drives the run; the rest end here.",
                file=sys.stderr,
            )
        raise SystemExit(0)


def _tasks_of_step(env: Mapping[str, str]) -> int:
    """0 in a batch script or an interactive shell, which stand for the whole job."""
    step = env.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) >= _SPECIAL_STEPS or "SLURM_PTY_PORT" in env:
        return 0
    return int(env.get("SLURM_NTASKS" if "SLURM_HET_SIZE" in env else "SLURM_STEP_NUM_TASKS", 1))


def _over_srun(allocator: SlurmAllocator, transport: SrunTransport, job: SlurmJob | None) -> Engine:
    launcher = AgentLauncher(transport, allocator, allocator.memory_of, SPARE_SHARE, keeps_idle_agents=True)
    return Engine("slurm", allocator, launcher, job=job, news=allocator, status_command="squeue --me")


def _on_this_node(
    settings: EngineSettings, granted: Resources, manages_gpus: bool, job: SlurmJob | None
) -> Engine:
    settings = grant.within(granted, manages_gpus, settings)
    node = describe_machine(settings)
    launcher = ForkLauncher(node.id, grant.trial_recipe(settings), settings.memory)
    step = f"slurm-{os.environ['SLURM_JOB_ID']}-{os.environ.get('SLURM_STEP_ID', 'batch')}"
    allocator = OneNodeAllocator(
        node, settings, Grant(step, node.resources, node.gpu_ids), launcher.template_pid
    )
    return Engine("local", allocator, launcher, sharing=allocator, job=job)


def _without_slurm(settings: EngineSettings, error: SlurmError) -> Engine:
    """As in a container, which has the job's variables and not Slurm's commands."""
    warnings.warn(
        f"Runs stay on this node of Slurm job {os.environ['SLURM_JOB_ID']}, and won't outlive its time "
        f"limit. {error}",
        stacklevel=1,
    )
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)
    memory = int(os.environ.get("SLURM_MEM_PER_NODE") or cpus * int(os.environ.get("SLURM_MEM_PER_CPU") or 0))
    return _on_this_node(settings, {"memory": memory * client.MEBIBYTE}, False, None)

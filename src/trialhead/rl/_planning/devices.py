"""Finds what the workers' devices have, and settles a run's settings for them: ahead if it can be known."""

from __future__ import annotations

import math
from typing import Any

from msgspec.structs import replace

from trialhead._engines.machine import total_memory
from trialhead._os.gpus import read_gpus
from trialhead._setup.init import current_settings
from trialhead._worker import session
from trialhead.rl._planning import process
from trialhead.rl._planning.sizes import OVERHEAD, ROOMY, cautious, generous_bytes
from trialhead.rl._spec import Device, RunSpec
from trialhead.rl.plan import NotEnoughMemoryError

Devices = tuple[Device, Device]
"""A learner's, and that of a worker that samples."""

_SAME_GPU = 0.97  # NVML and CUDA give slightly different totals.


def expected_devices(spec: RunSpec) -> Devices:
    """As far as the driver can tell. It takes this machine's largest GPU, so as never to refuse in error."""
    settings = current_settings()
    is_here = settings.address is None and not settings.uses_allocation and session.current() is None
    gpus = [gpu.memory for gpu in read_gpus() if gpu.memory] if is_here and any(spec.gpu_shares) else []
    ram = total_memory() / (spec.learners + spec.rollout_workers) if is_here else None
    learner, sampler = (
        _device(spec, "GPU", True, max(gpus) * min(1, share) if gpus else None)
        if share
        else _device(spec, "CPU", False, ram)
        for share in spec.gpu_shares
    )
    return learner, sampler


def settle_ahead(spec: RunSpec) -> RunSpec:
    """Refuses a run before it takes a GPU. What can't be found out here is left to the workers."""
    if not any(spec.gpu_shares) and spec.worker_memory is None:
        return spec
    devices = expected_devices(spec)
    if all(device.memory for device in devices):
        try:
            chosen, text = _choose(spec, devices)
            return replace(spec, **chosen, planned_for=devices, plan_text=text)
        except NotEnoughMemoryError:
            raise
        except Exception:  # The model may be on the cluster alone. If not, a worker meets the same fault.
            pass
    return spec


def settle_in_gang(spec: RunSpec) -> RunSpec:
    """Every rank calls it, before any weights are loaded."""
    import torch.distributed as dist

    from trialhead.rl._notes import note

    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, _own_device(spec, is_learner=dist.get_rank() < spec.learners))
    learners = found[: spec.learners]
    learner, sampler = (
        min(some, key=lambda it: it.memory) for some in (learners, found[spec.learners :] or learners)
    )
    is_planned = spec.planned_for and all(map(_covers, (learner, sampler), spec.planned_for))
    chosen, text = [dict[str, Any]()], spec.plan_text
    if dist.get_rank() == 0 and not is_planned:
        try:
            chosen[0], text = _choose(spec, (learner, sampler))
        except NotEnoughMemoryError:
            raise
        except Exception as error:
            chosen[0] = {"gradient_checkpointing": cautious(spec).gradient_checkpointing}
            text = f"The run's memory could not be planned ({type(error).__name__}: {error})."
    if text:
        note("info", "rl-plan", text)
    dist.broadcast_object_list(chosen, 0)
    return replace(spec, **chosen[0])


def _choose(spec: RunSpec, devices: Devices) -> tuple[dict[str, Any], str]:
    """The fields to change, and what to say of it. A small run is spared the seconds that planning takes."""
    room = min((device.memory or 0) * ROOMY - OVERHEAD[device.kind] for device in devices)
    if room == math.inf or generous_bytes(spec) < room:
        return {}, ""
    chosen, plan = process.plan(spec, *devices, tries_task=False)
    if plan.problem:
        raise NotEnoughMemoryError(plan)
    return chosen, str(plan)


def _own_device(spec: RunSpec, is_learner: bool) -> Device:
    import torch

    from trialhead import train
    from trialhead.train._devices import get_device

    if (device := get_device()).type != "cuda":
        return _device(spec, "CPU", False, total_memory() / train.get_context().get_local_world_size())
    share = min(1, spec.gpu_shares[0 if is_learner else 1])
    memory = torch.cuda.get_device_properties(device).total_memory * share
    return _device(spec, "GPU", torch.cuda.is_bf16_supported(False), memory)


def _device(spec: RunSpec, kind: str, prefers_bfloat16: bool, memory: float | None) -> Device:
    automatic = "bfloat16" if prefers_bfloat16 else "float32"
    return Device(kind, automatic if spec.dtype == "auto" else spec.dtype, spec.worker_memory or memory)


def _covers(real: Device, planned: Device) -> bool:
    return real[:2] == planned[:2] and (real.memory or 0) >= _SAME_GPU * (planned.memory or 0)

"""What this machine has, within the limits of its container."""

from __future__ import annotations

import os
import re
import socket

from trialhead._engines.settings import EngineSettings
from trialhead._model.resources import ACCELERATOR_LABEL, LOCAL_NODE, Node
from trialhead._os import cgroups


def describe_machine(settings: EngineSettings) -> Node:
    models = _gpu_models()
    visible = {**os.environ, **settings.env}.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        count = len(models) if settings.num_gpus is None else settings.num_gpus
        gpu_ids = [str(index) for index in range(count)]
    else:
        gpu_ids = [gpu for gpu in map(str.strip, visible.split(",")) if gpu not in ("", "-1", "NoDevFiles")]
        if settings.num_gpus is not None and settings.num_gpus > len(gpu_ids):
            raise ValueError(
                f"num_gpus={settings.num_gpus}, but CUDA_VISIBLE_DEVICES={visible!r} shows only "
                f"{len(gpu_ids)}. Lower num_gpus, or change the variable."
            )
        gpu_ids = gpu_ids[: settings.num_gpus] if models or settings.num_gpus is not None else []
    resources = {
        "CPU": float(cpu_count() if settings.num_cpus is None else settings.num_cpus),
        "memory": float(settings.memory or total_memory()),
        **({"GPU": float(len(gpu_ids))} if gpu_ids else {}),
        **settings.resources,
    }
    labels = {ACCELERATOR_LABEL: models[0]} if gpu_ids and models else {}
    return Node(
        LOCAL_NODE, socket.gethostname(), resources, gpu_ids=tuple(gpu_ids), labels=labels | settings.labels
    )


def cpu_count() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cgroups.cpu_quota() or allowed)))


def total_memory() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(group.limit for group in cgroups.memory_groups())])


def _gpu_models() -> list[str]:
    """Asks the NVIDIA driver, without starting CUDA. "NVIDIA A100-SXM4-40GB" gives "A100", as in Ray."""
    if not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")):
        return []
    import ctypes

    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():
        return []
    count, device, name = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    models = []
    for index in range(count.value):
        if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)):
            nvml.nvmlDeviceGetName(device, name, len(name))
            model = re.match(r"\w+\s+([A-Z0-9]+)", name.value.decode())
            models.append(model[1] if model else name.value.decode())
    nvml.nvmlShutdown()
    return models

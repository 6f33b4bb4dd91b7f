"""Which devices a worker was given."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from trialhead._worker.session import Session
from trialhead.train._run.program import active_session

if TYPE_CHECKING:
    import torch


def devices_of(session: Session) -> list[torch.device]:
    import torch

    if getattr(session.program, "runs_in_caller", False) and torch.cuda.is_available():
        return [torch.device("cuda", torch.cuda.current_device())]
    if not session.launch.gpu_ids or not torch.cuda.is_available():
        return [torch.device("cpu")]
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")  # The whole gang's GPUs on this node.
    return [torch.device("cuda", visible.index(gpu)) for gpu in session.launch.gpu_ids]


def to_device(batch: Any, device: torch.device, non_blocking: bool, pin: bool = False) -> Any:
    """Moves the tensors in nested dicts, lists and tuples, and whatever else has a `to` method."""
    import torch
    from torch.utils._pytree import tree_map

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.pin_memory() if pin else value).to(device, non_blocking=non_blocking)
        return value.to(device) if hasattr(value, "to") else value

    return tree_map(move, batch)


def get_devices() -> list[torch.device]:
    """This worker's GPUs, or the CPU."""
    return devices_of(active_session("torch.get_devices"))


def get_device() -> torch.device:
    """This worker's first GPU, or the CPU."""
    return devices_of(active_session("torch.get_device"))[0]

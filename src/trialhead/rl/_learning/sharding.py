"""FSDP: each learner holds a slice of every weight, gradient and optimiser state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def shard(model: Any, group: Any, device: torch.device) -> Any:
    mesh = DeviceMesh.from_group(group, device.type)
    blocks = set(model._no_split_modules or ())
    for module in reversed(list(model.modules())):
        if type(module).__name__ in blocks:
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def like(weight: Tensor, value: Tensor) -> Tensor:
    """This learner's part of a whole value, split as `weight` is."""
    if isinstance(weight, DTensor):
        return distribute_tensor(value, weight.device_mesh, weight.placements)
    return value

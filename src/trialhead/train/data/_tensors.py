"""Turns batches of NumPy arrays into tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trialhead._worker import session
from trialhead.train._devices import devices_of, to_device
from trialhead.train.data._columns import Column


def collator(
    dtypes: Any, device: Any, collate_fn: Callable[[Any], Any] | None, pin_memory: bool
) -> Callable[[Any], Any]:
    if collate_fn is not None and dtypes is not None:
        raise ValueError("collate_fn can't be combined with dtypes. Convert the tensors inside collate_fn.")
    if isinstance(device, str) and device == "auto":
        active = session.current()
        device = devices_of(active)[0] if active else "cpu"
    collate, target = collate_fn or partial(_tensors, dtypes), torch.device(device or "cpu")
    pin = pin_memory and torch.cuda.is_available()  # As in a DataLoader, only a GPU is worth pinning for.
    if target.type == "cpu" and not pin:
        return collate
    return lambda batch: to_device(collate(batch), target, non_blocking=pin, pin=pin)


def _tensors(dtypes: Any, batch: dict[str, Column]) -> dict[str, torch.Tensor]:
    by_column = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(batch, dtypes)
    if unknown := [name for name in by_column if name not in batch]:
        raise ValueError(f"dtypes names {unknown}, but the columns are {list(batch)}.")
    tensors = {}
    for name, column in batch.items():
        dtype = by_column.get(name)
        is_whole = isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
        if is_whole and column.dtype.kind == "f" and np.isnan(column).any():
            raise ValueError(f"Column {name!r} has missing values, which {dtype} can't hold. Fill them in.")
        try:
            tensors[name] = torch.as_tensor(column, dtype=dtype)
        except TypeError as error:
            if column.dtype.kind in "biufc":
                raise
            raise TypeError(
                f"Column {name!r} can't become a tensor: it holds {column.dtype} values such as "
                f"{column[0]!r}, not numbers of one type and shape. Drop it, or give a collate_fn that "
                "encodes or pads it."
            ) from error
    return tensors

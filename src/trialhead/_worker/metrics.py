"""Turns what the user reports into plain values, so that no reader needs their libraries."""

from __future__ import annotations

import enum
import numbers
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trialhead._model.capture import capture, check_depth, is_plain, short_repr
from trialhead._model.values import SCALARS, Opaque, Values

MAX_OBJECT_BYTES = 1 << 30
_DICTS = (dict, defaultdict, OrderedDict)


class Capture:
    """Collects the pickles of the objects that it meets."""

    def __init__(self, refuse_tensors: bool = False) -> None:
        self.pickles: dict[str, bytes] = {}
        self._refuse_tensors = refuse_tensors

    def __call__(self, value: Any) -> Any:
        return capture(value, self._stand_in)

    def _stand_in(self, value: Any) -> Any:
        if self._refuse_tensors and (number := _number_if_tensor(value)) is not value:
            return self(number)
        from trialhead._journal.objects import digest_of, try_pickle

        pickled = try_pickle(value)
        if pickled is None or len(pickled) > MAX_OBJECT_BYTES:
            return Opaque(short_repr(value))
        digest = digest_of(pickled)
        self.pickles[digest] = pickled
        return Opaque(short_repr(value), digest=digest)


def plain_number(value: Any) -> Any:
    """The number in a one-element array of any library, a `Decimal` or a `Fraction`. Or else the value."""
    if type(value) in SCALARS or isinstance(value, (dict, list, tuple, enum.Enum)):
        return value
    if _is_torch_tensor(value):  # An error of its device must not pass for "no number".
        return value.detach().item() if value.numel() == 1 else value
    with suppress(Exception):  # A user's object may raise anything, and is then kept as an object.
        item = value
        if hasattr(item, "shape"):
            is_a_time = getattr(getattr(item, "dtype", None), "kind", "") in ("m", "M")
            if is_a_time or any(size != 1 for size in item.shape):
                return value
            item = item.numpy() if hasattr(item, "numpy") else item
            item = item.tolist() if hasattr(item, "tolist") else item
            while type(item) is list:
                (item,) = item
        if type(item) is bool:
            return item
        if isinstance(item, numbers.Integral):
            return int(item)
        if hasattr(item, "__float__") and not isinstance(item, complex):
            return float(item)
    return value


def _is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor))


def _number_if_tensor(value: Any) -> Any:
    number = plain_number(value)
    if _is_torch_tensor(number):
        raise ValueError(
            f"A metric is a torch tensor of shape {tuple(value.shape)}, and only one-value tensors can "
            "be reported. Reduce it, pass tensor.tolist(), or save it in a checkpoint."
        )
    return number


def _with_numbers(metrics: Mapping[Any, Any], depth: int = 0) -> Values:
    """`capture` alone would keep a NumPy array of one element as an array."""
    check_depth(depth)
    values = dict(metrics)
    for key, value in values.items():
        if type(value) in _DICTS:
            values[key] = _with_numbers(value, depth + 1)
        elif type(value).__name__ == "ndarray":
            values[key] = plain_number(value)
    return values


def without_tensors(metrics: Mapping[Any, Any]) -> Values:
    """For metrics that are returned. Their objects are captured later, with the rest of the return value."""
    plain: Values = capture(_with_numbers(metrics), _number_if_tensor)
    return plain


def capture_metrics(metrics: Mapping[Any, Any]) -> tuple[Values, dict[str, bytes] | None]:
    if type(metrics) is dict and is_plain(metrics):
        return dict(metrics), None
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f'metrics must be a dict, and is {short_repr(metrics)}. Report it as {{"name": value}}.'
        )
    captured = Capture(refuse_tensors=True)
    return captured(_with_numbers(metrics)), captured.pickles or None

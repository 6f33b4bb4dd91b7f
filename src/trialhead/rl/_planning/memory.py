"""Counts memory by running the learner's own code on fake tensors, which have shapes and no data."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers import masking_utils

from trialhead.rl import _models
from trialhead.rl._generators.decoding import PREFILL_TOKENS
from trialhead.rl._learning import sharding
from trialhead.rl._learning.learner import Learner
from trialhead.rl._records import Episode, Group
from trialhead.rl._spec import RunSpec
from trialhead.rl.algorithms import GRPO, TokenBatch

_CPU = torch.device("cpu")
_COPIED_BY_GLOO = ("c10d::_allgather_base", "c10d::_reduce_scatter_base")
_MOST_OPERATIONS = 400_000  # About a minute. A recurrent model may make some for every token.


class OverLimit(Exception):
    """The trace was given up, since it had passed what there is."""


class UpdateMemory(NamedTuple):
    resting: int  # Between updates.
    peak: int
    whole_float32: int  # What the first learner holds on its host, to deal out shards or to merge adapters.


class SamplingMemory(NamedTuple):
    weights: int
    frozen_weights: int
    cached_token: float
    working: int  # The most that a pass holds beside the weights and the cache.


class _OwnLoss(GRPO):
    """Stands for a user's, which may read its tensors' values."""

    def loss(self, batch: TokenBatch) -> Any:
        return super().loss(batch)


class _Tracker(TorchDispatchMode):
    """Adds up the storages that are alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = self._operations = 0
        self.limit, self.uses_gloo = float("inf"), False
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes again for the local tensors.
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise RuntimeError(f"its passes take over {_MOST_OPERATIONS:,} operations")
        try:
            result = func(*args, **kwargs or {})
        except DataDependentOutputException:
            if func is not torch.ops.aten._local_scalar_dense.default:
                raise
            return args[0].dtype is not torch.bool and (1.0 if args[0].is_floating_point() else 1)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device == _CPU:
                self.count(tensor.untyped_storage())
        if self.uses_gloo and func.name().startswith(_COPIED_BY_GLOO):
            whole = max(tensor.nbytes for tensor in tree_leaves(args) if isinstance(tensor, FakeTensor))
            self.peak = max(self.peak, self.now + whole)
        if self.now > self.limit:
            raise OverLimit
        return result

    def count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


@contextlib.contextmanager
def _tracking() -> Iterator[_Tracker]:
    tracker, resize = _Tracker(), torch.UntypedStorage.resize_

    def resized(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)  # How FSDP frees and refills a layer, which is no operation on tensors.
        tracker.count(storage)

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        tracker,
        mock.patch.object(torch.UntypedStorage, "resize_", resized),
        mock.patch.object(DeviceMesh, "from_group", _for_real(DeviceMesh.from_group)),
        mock.patch.object(_models, "empty_model", _for_real(_models.empty_model)),
        # Unable to see that our rows are not packed, Transformers would build a mask that they don't get.
        mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None),
    ):
        yield tracker


def _for_real(function: Callable[..., Any]) -> Callable[..., Any]:
    """For what reads the values of small tensors of its own."""

    def call(*args: Any) -> Any:
        with _disable_current_modes():
            return function(*args)

    return call


def _fake_model(spec: RunSpec, dtype: torch.dtype, config: Any) -> Any:
    model = _models.empty_model(spec, dtype, config)
    sharding.materialize(model, lambda module, name, empty: torch.empty(empty.shape, dtype=empty.dtype))
    return model


def trace_update(
    spec: RunSpec, config: Any, prompt: int, length: int, limit: float = float("inf")
) -> UpdateMemory:
    """Of the first learner, in a step with the largest passes. `spec.dtype` must not be "auto"."""
    theirs, shared = spec.algorithm, ("temperature", "top_p", "max_importance_weight")
    kind = GRPO if theirs._has_built_in_loss() else _OwnLoss
    spec = replace(spec, algorithm=kind(**{name: getattr(theirs, name) for name in shared}))
    episodes = (theirs.prompts_per_minibatch or theirs.prompts_per_step) * theirs.samples_per_prompt
    if length - prompt == 1:  # One-token replies share their prompt's row.
        episodes //= theirs.samples_per_prompt
    episodes = -(-episodes // spec.learners)
    rows = min(episodes, -(-spec.micro_batch_tokens // length))
    width = length if rows == 1 else min(length, spec.micro_batch_tokens // rows)
    trained = min(width, length - prompt)
    count = rows * spec.learners
    group = Group(0, 0, [_episode(number % count, width, trained) for number in range(max(2, count))])
    dist.init_process_group("fake", rank=0, world_size=spec.learners, store=FakeStore())
    ranks: Any = SimpleNamespace(
        rank=0,
        device=_CPU,
        gradients=dist.group.WORLD,
        from_first_learner=lambda value: value,
        from_every_learner=lambda value: [value],
    )
    try:
        with _tracking() as tracker:

            def load(dtype: torch.dtype, device: torch.device) -> Any:
                return _fake_model(spec, dtype, config)

            learner = Learner(spec, ranks, load, load)
            for name in learner.optimizer.weights:
                learner.optimizer.state(name)
            resting = tracker.now
            # From the second pass on, the gradients of the first are there too.
            for weight in learner.optimizer.weights.values() if episodes > 1 else ():
                torch.autograd.backward(weight, torch.zeros_like(weight))
            tracker.peak, tracker.limit = tracker.now, limit
            tracker.uses_gloo = spec.learner_backend == "gloo"
            learner.update([group], 1)
            whole = 4 * sum(weight.numel() for weight in learner.model.parameters())
            return UpdateMemory(resting, tracker.peak, whole if spec.lora or spec.sharded else 0)
    finally:
        dist.destroy_process_group()


def _episode(number: int, width: int, trained: int) -> Episode:
    prompt = (number, *[0] * (width - trained))
    return Episode(prompt, [0] * trained, list(range(trained)), [0.0] * trained, reward=number)


def trace_sampling(spec: RunSpec, config: Any, prompts: int, length: int, replies: int) -> SamplingMemory:
    """Of reading as many contexts of this length as one pass takes, and of drawing a token for each reply."""
    dtype = _models.compute_dtype(spec, _CPU)
    with _tracking() as tracker, torch.no_grad():
        model = _fake_model(spec, dtype, config)
        if spec.lora:
            _models.cast_adapters(model, dtype)
        weights = tracker.peak = tracker.now
        frozen = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)

        def read(rows: int, width: int) -> int:
            """Returns what the cache then holds."""
            ids = torch.zeros(rows, width, dtype=torch.long)
            output = model(input_ids=ids, attention_mask=ids + 1, use_cache=True, logits_to_keep=1)
            return int(tracker.now - weights - ids.nbytes - output.logits.untyped_storage().nbytes())

        # A recurrent state doesn't grow, and the sampler's cache ignores sliding windows, as these do.
        short, longer = read(1, 2), read(1, 4)
        per_token = max(0, longer - short) / 2
        read(max(1, min(prompts, PREFILL_TOKENS // length)), length)
        copies = 3 if spec.algorithm.top_p == 1 else 7
        drawing = replies * config.get_text_config().vocab_size * 4 * copies
        states = replies * max(0, short - int(2 * per_token))
        return SamplingMemory(weights, frozen, per_token, max(tracker.peak - weights, drawing) + states)

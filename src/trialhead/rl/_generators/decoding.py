"""Four ways to get the next logits of a batch of sequences, from the fastest to the most general."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

Tokens = tuple[int, ...]

PREFILL_TOKENS = 16_384  # In one pass, padding and cached tokens included.
_TOKENS_WORTH_A_PASS = 256
_SPARE_COLUMNS = 64


class Prefix(NamedTuple):
    """Tokens, and their keys and values: two tensors of (heads, tokens, size) for each layer."""

    tokens: Tokens
    states: list[Tensor]


class Forward:
    """Calls a model with those arguments that it has."""

    def __init__(self, model: Any) -> None:
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(inner.forward).parameters
        self._model, self.device = model, model.device
        self._lacks = {"position_ids", "logits_to_keep"} - parameters.keys()
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in parameters), None)

    def uncached(self, ids: Tensor) -> Tensor:
        logits: Tensor = self._call(input_ids=ids, use_cache=False).logits[:, -1]
        return logits

    def cached(self, ids: Tensor, cache: Any, lengths: Sequence[int], width: int = 0) -> tuple[Tensor, Any]:
        """Rows of these `lengths`, cache included, are padded on the left: to `width`, or the longest."""
        if self._cache_name is None:
            raise TypeError("The model takes no cache.")
        inputs = {"input_ids": ids, "use_cache": True, self._cache_name: cache}
        if lengths:
            positions = torch.arange(-(width or max(lengths)), 0, device=self.device)
            positions = positions + self.tensor(lengths)[:, None]
            inputs["attention_mask"] = (positions >= 0).long()
            inputs["position_ids"] = positions[:, -ids.shape[1] :].clamp(min=0)
        output = self._call(**inputs)
        return output.logits[:, -1], getattr(output, self._cache_name)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def last(self, width: int, sequences: Sequence[Tokens]) -> Tensor:
        """So many tokens from the end of each, padded on the left."""
        return self.tensor([(0,) * (width - len(each)) + each[-width:] for each in sequences])

    def _call(self, **inputs: Any) -> Any:
        inputs["logits_to_keep"] = 1
        return self._model(**{name: value for name, value in inputs.items() if name not in self._lacks})


class Batch(Protocol):
    """Rows of tokens. Each method that changes them returns the next logits of the rows that it names."""

    pads: ClassVar[bool]
    """Whether its rows may differ in length."""
    refills: ClassVar[bool]
    """Whether `add` may be called again while it has rows."""

    def __init__(self, forward: Forward) -> None: ...

    def add(self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None], most_rows: int) -> Tensor:
        """Appends rows. Until the next call, the batch never has more than `most_rows`."""

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """Row i becomes the row `parents[i]` with one more token. Rows that are no parent are dropped."""

    def prefix(self, row: int, tokens: Tokens) -> Prefix | None:
        """A copy of a row's cache for a later `add`, if it can use one."""


class _SlotLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """Writes in place, where Transformers' own layer would copy the whole cache for each token."""

    def __init__(self, batch: SlotBatch, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers, self._window = batch.buffers[2 * index : 2 * index + 2], batch.window
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows, start, end = self._window
        self.keys, self.values = (buffer[:rows, :, start : end + 1] for buffer in self._buffers)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        return self.keys, self.values

    def get_seq_length(self) -> int:
        _, start, end = self._window
        return end - start


class SlotBatch:
    """Keys and values in buffers of our own, so that rows can come and go and be kept between turns.

    All rows end at the same column and have no gaps. So a model's own masks, sliding windows and ALiBi see an
    ordinary batch that is padded on the left.
    """

    pads: ClassVar[bool] = True
    refills: ClassVar[bool] = True

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.buffers: list[Tensor] = []  # Keys and values by turns, each (rows, heads, columns, size).
        self.window = [0, 0, 0]  # The rows and the columns that the next pass reads.
        self._lengths: list[int] = []
        self._end = self._most_rows = 0
        self._cache: Any = None

    def add(self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None], most_rows: int) -> Tensor:
        prefixes = self._with_common_prefix(contexts, prefixes)
        cached = [
            min(len(context) - 1, _common_length([context, prefix.tokens])) if prefix else 0
            for context, prefix in zip(contexts, prefixes, strict=True)
        ]
        first, self._most_rows = len(self._lengths), most_rows
        longest = max(map(len, contexts))
        logits: dict[int, Tensor] = {}
        for part in _prefill_passes(list(map(len, contexts)), cached):
            width = max(len(contexts[i]) - cached[i] for i in part)
            found, states = self._prefill([contexts[i] for i in part], [prefixes[i] for i in part], width)
            if not logits:
                self._reserve(longest, like=states)
            rows = self._forward.tensor([first + i for i in part])
            for buffer, state in zip(self.buffers, states, strict=True):
                buffer[rows, :, self._end - state.shape[2] : self._end] = state
            logits.update(zip(part, found, strict=True))
        self._lengths += map(len, contexts)
        return torch.stack([logits[i] for i in range(len(contexts))])

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        if moved := [(row, parent) for row, parent in enumerate(parents) if row != parent]:
            rows, sources = self._forward.tensor(moved).T
            columns = slice(self._end - max(self._lengths[parent] for _, parent in moved), self._end)
            for buffer in self.buffers:
                buffer[rows, :, columns] = buffer[sources, :, columns]
        self._lengths = [self._lengths[parent] for parent in parents]
        self._reserve(0, like=self.buffers)
        self.window[:] = len(parents), self._end - max(self._lengths), self._end
        self._lengths, self._end = [length + 1 for length in self._lengths], self._end + 1
        return self._forward.cached(self._forward.tensor(tokens)[:, None], self._cache, self._lengths)[0]

    def prefix(self, row: int, tokens: Tokens) -> Prefix:
        columns = slice(self._end - self._lengths[row], self._end)
        return Prefix(tokens, [buffer[row, :, columns].clone() for buffer in self.buffers])

    def _with_common_prefix(
        self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None]
    ) -> Sequence[Prefix | None]:
        """What all new prompts start with, such as a system message, is computed once."""
        fresh = [context for context, prefix in zip(contexts, prefixes, strict=True) if prefix is None]
        length = _common_length(fresh)
        if length * (len(fresh) - 1) < _TOKENS_WORTH_A_PASS:
            return prefixes
        tokens = fresh[0][:length]
        common = Prefix(tokens, [state[0] for state in self._prefill([tokens], [None], length)[1]])
        return [prefix or common for prefix in prefixes]

    def _prefill(
        self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None], width: int
    ) -> tuple[Tensor, list[Tensor]]:
        """Computes the last `width` tokens of each, and takes those before from its prefix."""
        cache, past = DynamicCache(), max(map(len, contexts)) - width
        reused = [
            (row, prefix.states, len(context) - width)
            for row, (context, prefix) in enumerate(zip(contexts, prefixes, strict=True))
            if prefix and len(context) > width
        ]

        def stacked(index: int) -> Tensor:
            like = reused[0][1][index]
            whole = like.new_zeros(len(contexts), like.shape[0], past, like.shape[2])
            for row, states, length in reused:
                whole[row, :, past - length :] = states[index][:, :length]
            return whole

        for layer in range(len(reused[0][1]) // 2 if reused else 0):
            cache.update(stacked(2 * layer), stacked(2 * layer + 1), layer)
        logits, _ = self._forward.cached(self._forward.last(width, contexts), cache, list(map(len, contexts)))
        layers: list[Any] = cache.layers
        return logits, [state for layer in layers for state in (layer.keys, layer.values)]

    def _reserve(self, length: int, like: Sequence[Tensor]) -> None:
        """Makes room for a row of this length and one more token, moving a layer at a time."""
        rows, _, columns, _ = self.buffers[0].shape if self.buffers else (0, 0, 0, 0)
        if self._most_rows <= rows and length <= self._end < columns:
            return
        used, kept = len(self._lengths), max(self._lengths, default=0)
        end, self._cache = max(length, kept), None
        self.buffers = self.buffers or list(like)
        for index, old in enumerate(self.buffers):
            # Zeros, since a masked NaN would still spoil the sum.
            new = old.new_zeros(self._most_rows, old.shape[1], end + _SPARE_COLUMNS, old.shape[3])
            new[:used, :, end - kept : end] = old[:used, :, self._end - kept : self._end]
            self.buffers[index] = new
        self._end, self._cache = end, DynamicCache()
        self._cache.layers = [_SlotLayer(self, index) for index in range(len(self.buffers) // 2)]


class PaddedBatch:
    """Uses the model's own cache, which may hold recurrent states too."""

    pads: ClassVar[bool] = True
    refills: ClassVar[bool] = False

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._lengths: list[int] = []
        self._width = 0
        self._cache: Any = None

    def add(self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None], most_rows: int) -> Tensor:
        self._lengths, self._width = list(map(len, contexts)), max(map(len, contexts))
        return self._logits(self._forward.last(self._width, contexts))

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        if list(parents) != list(range(len(self._lengths))):
            self._cache.reorder_cache(self._forward.tensor(parents))
        self._lengths = [self._lengths[parent] + 1 for parent in parents]
        self._width += 1
        return self._logits(self._forward.tensor(tokens)[:, None])

    def prefix(self, row: int, tokens: Tokens) -> None:
        return None

    def _logits(self, ids: Tensor) -> Tensor:
        logits, self._cache = self._forward.cached(
            ids, self._cache, self._lengths if self.pads else (), self._width
        )
        return logits


class UnpaddedBatch(PaddedBatch):
    """For a model that doesn't heed a mask or positions."""

    pads = False


class UncachedBatch:
    """Computes every row again for each token."""

    pads: ClassVar[bool] = False
    refills: ClassVar[bool] = False

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._rows: list[Tokens] = []

    def add(self, contexts: Sequence[Tokens], prefixes: Sequence[Prefix | None], most_rows: int) -> Tensor:
        self._rows = list(contexts)
        parts = torch.split(self._forward.tensor(self._rows), max(1, PREFILL_TOKENS // len(contexts[0])))
        return torch.cat([self._forward.uncached(ids) for ids in parts])

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        rows = [(*self._rows[parent], token) for parent, token in zip(parents, tokens, strict=True)]
        return self.add(rows, (), len(rows))

    def prefix(self, row: int, tokens: Tokens) -> None:
        return None


BATCHES: tuple[type[Batch], ...] = (SlotBatch, PaddedBatch, UnpaddedBatch, UncachedBatch)


def _common_length(sequences: Sequence[Tokens]) -> int:
    first, last = min(sequences, default=()), max(sequences, default=())  # No others differ sooner.
    return next((n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _prefill_passes(lengths: Sequence[int], cached: Sequence[int]) -> list[list[int]]:
    """Rows with about as much to compute share a pass, since each is padded to the most."""
    needs = [length - known for length, known in zip(lengths, cached, strict=True)]
    passes: list[list[int]] = []
    longest = padding = 0
    for row in sorted(range(len(needs)), key=lambda row: -needs[row]):
        if passes:
            longest, padding = max(longest, lengths[row]), padding + needs[passes[-1][0]] - needs[row]
        if not passes or (len(passes[-1]) + 1) * longest > PREFILL_TOKENS or padding > _TOKENS_WORTH_A_PASS:
            passes.append([])
            longest, padding = lengths[row], 0
        passes[-1].append(row)
    return passes

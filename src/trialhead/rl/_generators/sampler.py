"""Continuous batching with a Transformers model.

A finished reply's place goes to a waiting request. Requests share a row of the batch for as long as their
tokens are the same, so a group's prompt is computed once, and so is every token until its replies differ.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trialhead.rl._generators.decoding import (
    BATCHES,
    Batch,
    Forward,
    Prefix,
    SlotBatch,
    Tokens,
    UncachedBatch,
)
from trialhead.rl._models import ordinary_tokens
from trialhead.rl.generation import Completion, GenerationRequest

# The mean error of a right path, as a share of the logits' spread, stays under these.
_FULL_PRECISION_ERROR, _HALF_PRECISION_ERROR = 1e-4, 0.04
_BLOCK = 256


class _Reply:
    def __init__(self, episode: int, request: GenerationRequest, is_last: bool) -> None:
        self.episode, self.request, self.is_last = episode, request, is_last
        self.key = (request.tokens, request.temperature, request.top_p)  # Equal ones can share a row.
        self.most_tokens = len(request.tokens) + request.max_new_tokens
        self.random = random.Random(request.seed)
        self.row = 0
        self.tokens: list[int] = []
        self.logprobs: list[float] = []


class Sampler:
    """Samples at most `most_replies` at once, whose caches and those kept take at most `cache_tokens`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        end_tokens: Collection[int],
        kind: type[Batch],
        most_replies: int,
        cache_tokens: float = math.inf,
    ) -> None:
        self._forward, self._tokenizer, self._end_tokens = Forward(model), tokenizer, end_tokens
        self._kind, self._most_replies, self._cache_tokens = kind, most_replies, cache_tokens
        self._waiting: deque[_Reply] = deque()
        self._running: dict[Batch, list[_Reply]] = {}
        self._kept: dict[int, Prefix] = {}  # By episode, between its turns.
        self._reserved = 0  # The tokens that the running batch may come to hold.

    def submit(self, episode: int, request: GenerationRequest, is_last: bool) -> None:
        self._waiting.append(_Reply(episode, request, is_last))

    def release(self, episode: int) -> None:
        self._kept.pop(episode, None)

    def clear(self) -> None:
        self._kept.clear()

    @torch.no_grad()
    def step(self) -> list[tuple[int, Completion]]:
        """Gives one more token to every running reply, and to those that it starts."""
        logits = {batch: [_advance(batch, replies)] for batch, replies in self._running.items()}
        for batch, replies in self._batches_for(self._admit()):
            found, running = logits.setdefault(batch, []), self._running.setdefault(batch, [])
            running += replies
            found.append(self._start(batch, replies, sum(map(len, found)), len(running)))
        ended = []
        for batch, found in logits.items():
            replies = self._running.pop(batch)
            _draw(replies, (found[0] if len(found) == 1 else torch.cat(found)).float())
            for reply in replies:
                stopped = reply.tokens[-1] in self._end_tokens or self._has_stop_string(reply)
                if stopped or len(reply.tokens) >= reply.request.max_new_tokens:
                    ended.append((reply.episode, Completion(reply.tokens, reply.logprobs, not stopped)))
                    self._keep(batch, reply)
                else:
                    self._running.setdefault(batch, []).append(reply)
        return ended

    def _admit(self) -> list[_Reply]:
        running = [reply for replies in self._running.values() for reply in replies]
        # Each start costs a pass. Where the new rows can't join the old, it costs one for every token.
        least = self._most_replies // 16 if self._kind.refills else self._most_replies // 2
        if not self._waiting or self._most_replies - len(running) < min(least, len(self._waiting)):
            return []
        longest = max((reply.most_tokens for reply in running), default=0)
        count = 0
        for reply in itertools.islice(self._waiting, self._most_replies - len(running)):
            rows, width = len(running) + count + 1, max(longest, reply.most_tokens)
            if rows > 1 and rows * width > self._cache_tokens:
                break
            count, longest = count + 1, width
        whole = count  # A group that was split would have its prompt computed twice.
        while 0 < whole < len(self._waiting) and self._waiting[whole - 1].key == self._waiting[whole].key:
            whole -= 1
        count = whole if whole or running else count
        if count:
            self._reserved = (len(running) + count) * longest
        admitted = [self._waiting.popleft() for _ in range(count)]
        self._evict(sparing={reply.episode for reply in admitted})
        return admitted

    def _batches_for(self, replies: list[_Reply]) -> list[tuple[Batch, list[_Reply]]]:
        if replies and self._kind.refills and self._running:
            return [(next(iter(self._running)), replies)]
        parts: dict[int, list[_Reply]] = {}
        for reply in replies:
            parts.setdefault(0 if self._kind.pads else len(reply.request.tokens), []).append(reply)
        return [(self._kind(self._forward), part) for part in parts.values()]

    def _start(self, batch: Batch, replies: Sequence[_Reply], first_row: int, most_rows: int) -> Tensor:
        rows: dict[tuple[Tokens, float, float], int] = {}
        prefixes: dict[int, Prefix | None] = {}
        for reply in replies:
            reply.row = rows.setdefault(reply.key, first_row + len(rows))
            prefixes[reply.row] = self._kept.pop(reply.episode, prefixes.get(reply.row))
        return batch.add([tokens for tokens, _, _ in rows], list(prefixes.values()), most_rows)

    def _keep(self, batch: Batch, reply: _Reply) -> None:
        tokens = () if reply.is_last else (*reply.request.tokens, *reply.tokens[:-1])
        if tokens and (prefix := batch.prefix(reply.row, tokens)):
            self._kept[reply.episode] = prefix
            self._evict(sparing=())

    def _evict(self, sparing: Collection[int]) -> None:
        """The latest go first, since their turns will come last."""
        if self._cache_tokens == math.inf:
            return
        held = self._reserved + sum(len(prefix.tokens) for prefix in self._kept.values())
        for episode in reversed(list(self._kept)):
            if held > self._cache_tokens and episode not in sparing:
                held -= len(self._kept.pop(episode).tokens)

    def _has_stop_string(self, reply: _Reply) -> bool:
        if not (stops := reply.request.stop):
            return False
        longest = max(len(stop.encode()) for stop in stops)  # No token is shorter than a byte.
        tail = self._tokenizer.decode(reply.tokens[-longest - 1 :], clean_up_tokenization_spaces=False)
        return any(stop in tail for stop in stops)


def _advance(batch: Batch, replies: Sequence[_Reply]) -> Tensor:
    """A row stays in its place if it can, since moving it copies its cache."""
    branches = list(dict.fromkeys((reply.row, reply.tokens[-1]) for reply in replies))
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    rows = {staying.get(row) or next(moving): row for row in range(len(branches))}
    for reply in replies:
        reply.row = rows[reply.row, reply.tokens[-1]]
    return batch.advance([parent for parent, _ in rows], [token for _, token in rows])


def _draw(replies: Sequence[_Reply], logits: Tensor) -> None:
    """Each reply draws from its own generator, so that it doesn't depend on the rest of the batch."""
    temperatures, top_ps = [1.0] * len(logits), [1.0] * len(logits)
    for reply in replies:
        if reply.request.temperature:
            temperatures[reply.row], top_ps[reply.row] = reply.request.temperature, reply.request.top_p
    if set(temperatures) != {1.0}:
        logits = logits / logits.new_tensor(temperatures)[:, None]
    if min(top_ps) < 1:
        logits = _nucleus(logits, logits.new_tensor(top_ps)[:, None])
    probabilities = logits.softmax(-1)
    rows = torch.tensor([reply.row for reply in replies], device=logits.device)
    tokens = _inverse_cdf(probabilities, rows, [reply.random.random() for reply in replies])
    if any(greedy := [not reply.request.temperature for reply in replies]):
        tokens = torch.where(torch.tensor(greedy, device=logits.device), logits.argmax(-1)[rows], tokens)
    for reply, token, chance in zip(
        replies, tokens.tolist(), probabilities[rows, tokens].tolist(), strict=True
    ):
        if not chance > 0:
            raise FloatingPointError(
                "The model's output is not finite. Lower learning_rate, or check the model."
            )
        reply.tokens.append(token)
        reply.logprobs.append(math.log(chance))


def _nucleus(logits: Tensor, top_ps: Tensor) -> Tensor:
    """Leaves the fewest tokens whose probabilities add up to top-p, and any that tie with the last."""
    ranked = logits.sort(-1, descending=True).values
    last = (ranked.softmax(-1).cumsum(-1) < top_ps).sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
    return logits.masked_fill((logits < ranked.gather(-1, last)) & (top_ps < 1), -math.inf)


def _inverse_cdf(probabilities: Tensor, rows: Tensor, draws: list[float]) -> Tensor:
    """The token at each uniform draw: first its block, and then its place in that.

    A running sum needs float64, or it would swallow rare tokens, and over a whole vocabulary that is slow.
    """
    size = probabilities.shape[-1]
    whole = size - size % _BLOCK
    sums = torch.unflatten(probabilities[:, :whole], -1, (whole // _BLOCK, _BLOCK)).sum(-1)
    sums = torch.cat([sums, probabilities[:, whole:].sum(-1, keepdim=True)], -1)
    uniform = torch.tensor(draws, dtype=torch.float64, device=rows.device)[:, None]
    blocks, uniform = _search(sums[rows], uniform)
    tokens = blocks * _BLOCK + torch.arange(min(size, _BLOCK), device=rows.device)
    places, _ = _search(probabilities[rows[:, None], tokens.clamp(max=size - 1)] * (tokens < size), uniform)
    return (blocks * _BLOCK + places).clamp(max=size - 1)[:, 0]


def _search(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Which weight each draw falls on, and where inside it."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    target = uniform * ends[:, -1:]
    found = torch.searchsorted(ends, target, right=True).clamp(max=ends.shape[-1] - 1)
    inside = 1 - (ends.gather(-1, found) - target) / weights.gather(-1, found)
    return found, inside.clamp(0, 1 - 1e-12)


def choose_batch(model: Any, tokenizer: Any) -> type[Batch]:
    """The fastest kind whose samples have the probabilities of a plain pass over each whole sequence.

    Architectures differ in what they do with masks, positions and caches, and many ignore what they don't
    support. So this is measured, and not looked up.
    """
    limit = _FULL_PRECISION_ERROR if model.dtype == torch.float32 else _HALF_PRECISION_ERROR
    errors = {}
    for kind in BATCHES:
        try:
            errors[kind] = _error_of(kind, model, tokenizer)
        except Exception:
            if kind is UncachedBatch:
                raise
        else:
            if errors[kind] <= limit:
                return kind
    # Rounding can be worse than usual, as when it sends a token to another expert.
    if errors[UncachedBatch] <= 10 * limit:
        return next(kind for kind, error in errors.items() if error <= 2 * errors[UncachedBatch])
    raise ValueError(
        f"A model of type {model.config.model_type!r} can't be trained here: the probability that it gives a "
        "token depends on the tokens after it, or on chance. Use a causal language model."
    )


@torch.no_grad()
def _error_of(kind: type[Batch], model: Any, tokenizer: Any) -> float:
    """Of replies that are padded, share a row, start late and go on from a kept cache."""
    draw, ordinary = random.Random(0), ordinary_tokens(model, tokenizer)
    room = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    long, short, late = (tuple(draw.choices(ordinary, k=length)) for length in (7 if room >= 12 else 3, 2, 1))
    sampler = Sampler(model, tokenizer, (), kind, most_replies=8)
    contexts: list[Tokens] = []

    def submit(episode: int, context: Tokens, new_tokens: int) -> None:
        contexts[episode : episode + 1] = [context]
        sampler.submit(episode, GenerationRequest(context, new_tokens, 4.0, (), episode), is_last=False)

    for episode, (context, new_tokens) in enumerate([(long, 3), (short, 2), (short, 4)]):
        submit(episode, context, new_tokens)
    errors = []
    for step in range(4):
        for episode, (tokens, logprobs, _) in sampler.step():
            whole = (*contexts[episode], *tokens)
            ids = torch.tensor([whole], device=model.device)
            logits = model(input_ids=ids, use_cache=False).logits[0, -len(tokens) - 1 : -1].float() / 4.0
            expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
            spread = logits.nan_to_num(neginf=0).clamp(min=-1e3).std(-1) + 1e-3
            errors += ((expected - expected.new_tensor(logprobs)).abs() / spread).tolist()
            if step == 1:
                submit(episode, (*whole, *late), 2)
                submit(3, late, 2)
    return max(sum(errors) / len(errors), _shift_error(model, short, long) if kind is SlotBatch else 0)


def _shift_error(model: Any, short: Tokens, long: Tokens) -> float:
    """How much a row's cache depends on its padding. It must not, since `SlotBatch` moves it.

    Where attention is flat, the logits would hide this until training had sharpened it.
    """
    states = []
    for contexts in ([short], [short, long]):
        (batch := SlotBatch(Forward(model))).add(contexts, [None] * len(contexts), len(contexts))
        states.append(batch.prefix(0, short).states[:4])  # In later layers, rounding adds up.
    return max(
        float((alone - padded).float().norm() / alone.float().norm().clamp(min=1e-12))
        for alone, padded in zip(*states, strict=True)
    )

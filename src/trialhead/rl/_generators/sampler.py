"""Batched, KV-cached sampling with Transformers.

Requests share a row of the batch for as long as their tokens are the same. So a group's prompt is computed
once, and so is every token up to the first at which its replies differ.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trialhead.rl._models import cache_argument, left_padded
from trialhead.rl.generation import Completion, GenerationRequest


class _Reply:
    def __init__(self, request: GenerationRequest, row: int) -> None:
        self.request, self.row = request, row
        self.random = random.Random(request.seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.stopped = False


class TransformersGenerator:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._cache_argument = cache_argument(model)
        ends = model.generation_config.eos_token_id
        self._end_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    @torch.no_grad()
    def generate(self, requests: Sequence[GenerationRequest], version: int) -> list[Completion]:
        rows: dict[tuple[tuple[int, ...], float], int] = {}
        replies = [_Reply(r, rows.setdefault((r.tokens, r.temperature), len(rows))) for r in requests]
        device = self._model.device
        inputs: dict[str, Any] = left_padded([tokens for tokens, _ in rows], device)
        live = replies
        while live:
            output = self._model(**inputs, use_cache=True, logits_to_keep=1)
            self._extend(live, output.logits[:, -1].float())
            live = [r for r in live if not r.stopped and len(r.tokens) < r.request.max_new_tokens]
            if live:
                inputs = self._next_inputs(live, inputs, getattr(output, self._cache_argument))
        return [Completion(reply.tokens, reply.logprobs, not reply.stopped) for reply in replies]

    def _extend(self, replies: Sequence[_Reply], logits: Tensor) -> None:
        temperatures = [1.0] * len(logits)
        draws: list[list[float]] = [[] for _ in temperatures]
        columns = []
        for reply in replies:
            temperatures[reply.row] = reply.request.temperature or 1.0
            columns.append(len(draws[reply.row]))
            draws[reply.row].append(reply.random.random())
        logprobs = (logits / logits.new_tensor(temperatures)[:, None]).log_softmax(-1)
        rows = [reply.row for reply in replies]
        tokens = logits.argmax(-1)[rows]
        if any(reply.request.temperature for reply in replies):
            greedy = torch.tensor([not reply.request.temperature for reply in replies], device=logits.device)
            tokens = torch.where(greedy, tokens, _inverse_cdf(logprobs, draws)[rows, columns])
        chosen = logprobs[rows, tokens]
        if not chosen.isfinite().all():
            raise FloatingPointError(
                "The model's output is not finite. Lower learning_rate, or check the model."
            )
        for reply, token, logprob in zip(replies, tokens.tolist(), chosen.tolist(), strict=True):
            reply.tokens.append(token)
            reply.logprobs.append(logprob)
            reply.stopped = token in self._end_tokens or self._has_stop_string(reply)

    def _has_stop_string(self, reply: _Reply) -> bool:
        if not (stops := reply.request.stop):
            return False
        longest = max(len(stop.encode()) for stop in stops)  # No token is shorter than a byte.
        tail = self._tokenizer.decode(reply.tokens[-longest - 1 :])
        return any(stop in tail for stop in stops)

    def _next_inputs(self, replies: Sequence[_Reply], inputs: dict[str, Any], cache: Any) -> dict[str, Any]:
        branches: dict[tuple[int, int], int] = {}
        for reply in replies:
            reply.row = branches.setdefault((reply.row, reply.tokens[-1]), len(branches))
        mask = inputs["attention_mask"]
        parents, tokens = mask.new_tensor(list(branches)).T
        if [parent for parent, _ in branches] != list(range(len(mask))):
            cache.reorder_cache(parents)
        return {
            "input_ids": tokens[:, None].contiguous(),
            "attention_mask": torch.nn.functional.pad(mask[parents], (0, 1), value=1),
            "position_ids": inputs["position_ids"][parents, -1:] + 1,
            self._cache_argument: cache,
        }


def _inverse_cdf(logprobs: Tensor, draws: list[list[float]]) -> Tensor:
    """A token for each of each row's uniform draws. In float32, the sum would swallow rare tokens."""
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    most = max(map(len, draws))
    uniform = cumulative.new_tensor([row + [0.0] * (most - len(row)) for row in draws])
    found = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return found.clamp(max=logprobs.shape[-1] - 1)

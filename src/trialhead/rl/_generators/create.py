"""Makes the generator that a run asks for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from trialhead.rl import _models
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._generators.decoding import PaddedBatch, UncachedBatch, UnpaddedBatch
from trialhead.rl._generators.in_process import BuiltInGenerator, CustomGenerator
from trialhead.rl._generators.protocol import StreamingGenerator
from trialhead.rl._generators.sampler import Sampler, choose_batch
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import VLLM

_SLOWER = {
    PaddedBatch: "computes an episode's context again at each turn",
    UnpaddedBatch: "batches only contexts of equal length",
    UncachedBatch: "has no cache",
}


def create_generator(
    spec: RunSpec,
    chat: Chat,
    device: torch.device,
    scratch: str,
    tell: Callable[[str], None],
    learners_model: Any = None,
) -> StreamingGenerator:
    """It loads the model from its path, unless it is given the learner's own, and then takes no weights."""
    if isinstance(spec.generator, VLLM):
        from trialhead.rl._generators.vllm_client import VLLMGenerator

        sleeps = device.type == "cuda" and not spec.rollout_workers
        return VLLMGenerator(spec, spec.generator, chat.end_tokens, device, scratch, sleeps)
    model = _models.load_for_sampling(spec, device) if learners_model is None else learners_model
    weights = _models.trainable(model) if learners_model is None else {}
    if spec.generator is not None:
        return CustomGenerator(spec.generator(model, chat.tokenizer), weights, spec.generation_batch_size)
    kind = choose_batch(model, chat.tokenizer)
    if kind in _SLOWER:
        tell(
            f"For a model of type {model.config.model_type!r}, the sampler's fastest way doesn't give the "
            f"model's own probabilities. It uses a slower one that does, and {_SLOWER[kind]}."
        )
    cache_tokens = spec.generation_cache_tokens or math.inf
    sampler = Sampler(model, chat.tokenizer, chat.end_tokens, kind, spec.generation_batch_size, cache_tokens)
    return BuiltInGenerator(sampler, weights)

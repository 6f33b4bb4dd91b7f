"""The generators that hold a Transformers model in the worker itself: the built-in one, and a user's own."""

from __future__ import annotations

import torch

from trialhead.rl._generators.protocol import NamedWeights
from trialhead.rl._generators.sampler import Sampler
from trialhead.rl.generation import Completion, GenerationRequest, Generator


class BuiltInGenerator:
    """`weights` are those that an update replaces: none, if the sampler has the learner's own model."""

    lockstep = False

    def __init__(self, sampler: Sampler, weights: dict[str, torch.Tensor]) -> None:
        self._sampler, self._weights = sampler, weights
        self.submit, self.step, self.release = sampler.submit, sampler.step, sampler.release

    def load_weights(self, weights: NamedWeights, version: int) -> None:
        self._sampler.clear()
        for name, new in weights:
            weight = self._weights[name]
            weight.data = new.to(weight.device, weight.dtype, copy=True)

    def sleep(self) -> None:
        self._sampler.clear()
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)

    def wake(self) -> None:
        pass

    def close(self) -> None:
        pass


class CustomGenerator:
    """Drives what `factory(model, tokenizer)` made. It never sleeps, since that may hold on to weights."""

    lockstep = True

    def __init__(self, generator: Generator, weights: dict[str, torch.Tensor], batch_size: int) -> None:
        self._generator, self._weights = generator, weights
        self._batch_size, self._version = batch_size, -1
        self._waiting: dict[int, GenerationRequest] = {}

    def load_weights(self, weights: NamedWeights, version: int) -> None:
        self._version = version
        for name, new in weights:
            self._weights[name].data.copy_(new)

    def sleep(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def submit(self, episode: int, request: GenerationRequest, is_last: bool) -> None:
        self._waiting[episode] = request

    def step(self) -> list[tuple[int, Completion]]:
        episodes = sorted(self._waiting)[: self._batch_size]
        requests = [self._waiting.pop(episode) for episode in episodes]
        with torch.no_grad():
            completions = self._generator.generate(requests, self._version)
        if len(completions) != len(requests) or not all(
            0 < len(each.tokens) == len(each.logprobs) for each in completions
        ):
            raise ValueError(
                "generate must return a Completion for each request, with at least one token, and a "
                "log-probability for each token."
            )
        return list(zip(episodes, completions, strict=True))

    def release(self, episode: int) -> None:
        pass

    def close(self) -> None:
        pass

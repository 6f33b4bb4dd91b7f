"""What a generation back end must do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class GenerationRequest(NamedTuple):
    """One reply that a `Generator` is to sample.

    Args:
        tokens: The context. Every request of a group starts with the same one.
        max_new_tokens: The longest reply.
        temperature: 0 is greedy.
        stop: Strings that end the reply.
        seed: Draw from this alone, so that the run doesn't depend on how its work is shared out.
    """

    tokens: tuple[int, ...]
    max_new_tokens: int
    temperature: float
    stop: tuple[str, ...]
    seed: int


class Completion(NamedTuple):
    """One sampled reply.

    Args:
        tokens: With the end token or stop string, if there was one.
        logprobs: Of each token, at the request's temperature. The loss's ratio is taken to these.
        truncated: Whether it was cut off at `max_new_tokens`.
    """

    tokens: list[int]
    logprobs: list[float]
    truncated: bool


class Generator(Protocol):
    """Made on each sampling worker by `RLTrainer(generator=factory)`, as `factory(model, tokenizer)`."""

    def generate(self, requests: Sequence[GenerationRequest], version: int) -> list[Completion]:
        """Returns one completion for each request, in order.

        Args:
            requests: The replies to sample.
            version: Changes whenever the weights in `model` have.
        """

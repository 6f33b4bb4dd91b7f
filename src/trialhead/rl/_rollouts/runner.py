"""Plays a batch of episodes with a generator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._episodes.batch import EpisodeBatch, Turn
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._records import Group
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import GenerationRequest, Generator


class RolloutRequest(NamedTuple):
    """The groups to sample."""

    draws: tuple[tuple[int, int], ...]  # Each is a number that seeds the group, and a row.
    samples: int
    temperature: float
    evaluating: bool = False

    def share(self, index: int, among: int) -> RolloutRequest:
        """Shares are contiguous, so joining their results in order of rank keeps the order of the draws."""
        count = len(self.draws)
        return self._replace(draws=self.draws[count * index // among : count * (index + 1) // among])


class EpisodeRunner:
    def __init__(
        self, spec: RunSpec, chat: Chat, generator: Generator, pool: SandboxPool, context: float
    ) -> None:
        self._spec, self._chat, self._generator, self._pool = spec, chat, generator, pool
        self._context = context

    def play(self, order: RolloutRequest, version: int) -> list[Group]:
        spec, size = self._spec, self._spec.generation_batch_size
        batch = EpisodeBatch(
            spec, self._chat, self._pool, self._context, order.draws, order.samples, order.evaluating, version
        )
        while not batch.finished:
            turns = batch.turns(wait=True)
            while batch.calling:
                turns += batch.turns(wait=True)
            turns.sort()
            for start in range(0, len(turns), size):
                self._reply(batch, turns[start : start + size], order.temperature, version)
        return batch.groups

    def _reply(self, batch: EpisodeBatch, turns: Sequence[Turn], temperature: float, version: int) -> None:
        stop = tuple(self._spec.algorithm.stop)
        requests = [
            GenerationRequest(it.tokens, it.max_new_tokens, temperature, stop, it.seed) for it in turns
        ]
        completions = self._generator.generate(requests, version)
        if len(completions) != len(turns) or not all(
            0 < len(each.tokens) == len(each.logprobs) for each in completions
        ):
            raise ValueError(
                "generate must return a Completion for each request, with at least one token, and a "
                "log-probability for each token."
            )
        for turn, completion in zip(turns, completions, strict=True):
            batch.reply(turn, completion)

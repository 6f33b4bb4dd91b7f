"""Runs a batch of episodes: passes their turns to a generator, and its replies back, as each is ready."""

from __future__ import annotations

from typing import NamedTuple

from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._episodes.batch import EpisodeBatch, Turn
from trialhead.rl._episodes.chat import Chat
from trialhead.rl._generators.protocol import StreamingGenerator
from trialhead.rl._records import Group
from trialhead.rl._spec import RunSpec
from trialhead.rl.generation import GenerationRequest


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
        self, spec: RunSpec, chat: Chat, generator: StreamingGenerator, pool: SandboxPool, context: float
    ) -> None:
        self._spec, self._chat, self._pool, self._context = spec, chat, pool, context
        self.generator = generator

    def run(self, request: RolloutRequest, version: int) -> list[Group]:
        generator, algorithm = self.generator, self._spec.algorithm
        draws, samples, temperature, evaluating = request
        batch = EpisodeBatch(
            self._spec, self._chat, self._pool, self._context, draws, samples, evaluating, version
        )
        stop, sampling = tuple(algorithm.stop), dict[int, Turn]()
        while not batch.finished:
            turns = batch.turns(wait=not sampling)
            while generator.lockstep and batch.calling:
                turns += batch.turns(wait=True)
            for turn in turns:
                sampling[turn.episode] = turn
                wanted = GenerationRequest(
                    turn.tokens, turn.max_new_tokens, temperature, stop, turn.seed, algorithm.top_p
                )
                generator.submit(turn.episode, wanted, turn.is_last)
            for episode, completion in generator.step() if sampling else ():
                batch.reply(sampling.pop(episode), completion)
            for episode in batch.ended():
                generator.release(episode)
        return batch.groups

"""Plays episodes between a generator and the reward function or environments."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._envs.server import Call
from trialhead.rl._episodes.chat import Chat, template_errors
from trialhead.rl._records import Episode, Group
from trialhead.rl._rows import Messages, Row
from trialhead.rl._spec import RunSpec
from trialhead.rl.errors import RowError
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


class _Rollout(Struct):
    row: Row
    group: Group
    name: str  # Seeds it, whoever plays it.
    slot: int
    episode: Episode
    reply: str = ""
    failed: bool = False


class EpisodeRunner:
    def __init__(
        self, spec: RunSpec, chat: Chat, generator: Generator, pool: SandboxPool, context: float
    ) -> None:
        self._spec, self._chat, self._generator, self._pool = spec, chat, generator, pool
        self._context = context

    def play(self, order: RolloutRequest, version: int) -> list[Group]:
        rows = self._spec.eval_rows if order.evaluating else self._spec.rows
        groups, plays = [], list[_Rollout]()
        for number, index in order.draws:
            groups.append(group := Group(index, version))
            prompt = self._chat.prompt(rows[index].prompt)
            for sample in range(order.samples):
                name = f"{self._spec.seed} {order.evaluating} {number} {sample}"
                plays.append(
                    _Rollout(rows[index], group, name, len(plays) % self._pool.size, Episode(prompt))
                )
        if self._spec.task.reward:
            self._reply(plays, order, version)
            for play, reward in self._ask([(p, Call("score", (p.reply, p.row.columns))) for p in plays]):
                play.episode.reward = reward
        else:
            # A live environment has a process to itself, so that its crash loses no other's state.
            for start in range(0, len(plays), self._pool.size):
                self._converse(plays[start : start + self._pool.size], order, version)
        for play in plays:
            if not play.failed:
                play.group.episodes.append(play.episode)
        return groups

    def _converse(self, plays: Sequence[_Rollout], order: RolloutRequest, version: int) -> None:
        openings = [
            (play, Call("begin", (_as_messages(play.row.prompt), play.row.columns))) for play in plays
        ]
        live = [self._opened(play, messages) for play, messages in self._ask(openings)]
        while live:
            self._reply(live, order, version)
            going_on = []
            for play, step in self._ask([(play, Call("step", (play.reply,))) for play in live]):
                play.episode.reward += step.reward
                has_turns = not step.done and play.episode.turns < self._spec.task.max_turns
                if has_turns and self._observe(play, step.observations):
                    going_on.append(play)
            live = going_on
        for play, metrics in self._ask([(play, Call("end")) for play in plays if not play.failed]):
            play.episode.metrics = metrics

    def _opened(self, play: _Rollout, messages: Messages) -> _Rollout:
        if messages != _as_messages(play.row.prompt):
            as_text = isinstance(play.row.prompt, str)
            with template_errors(play.row, "what the environment's init returned"):
                prompt = self._chat.prompt("\n".join(m["content"] for m in messages) if as_text else messages)
            limit = min(self._spec.max_prompt_tokens or self._context, self._context - 1)
            if not 0 < len(prompt) <= limit:
                problem = (
                    f"the environment's init made a prompt of {len(prompt)} tokens. Keep to 1 to {limit}."
                )
                raise RowError(play.row.where, problem)
            play.episode.prompt = prompt
        return play

    def _observe(self, play: _Rollout, messages: Messages) -> bool:
        """False if the context has no room for another turn."""
        episode = play.episode
        with template_errors(play.row, "the environment's observation"):
            tokens = self._chat.observation(messages, episode.tokens[-1], isinstance(play.row.prompt, str))
        if len(tokens) >= self._room(episode):
            episode.truncated = True
            return False
        episode.tokens += tokens
        return True

    def _room(self, episode: Episode) -> float:
        return self._context - len(episode.prompt) - len(episode.tokens)

    def _reply(self, plays: Sequence[_Rollout], order: RolloutRequest, version: int) -> None:
        size = self._spec.generation_batch_size
        for batch in (plays[start : start + size] for start in range(0, len(plays), size)):
            completions = self._generator.generate([self._request(play, order) for play in batch], version)
            if len(completions) != len(batch) or not all(
                0 < len(each.tokens) == len(each.logprobs) for each in completions
            ):
                raise ValueError(
                    "generate must return a Completion for each request, with at least one token, and a "
                    "log-probability for each token."
                )
            for play, (tokens, logprobs, truncated) in zip(batch, completions, strict=True):
                episode = play.episode
                episode.trained += range(len(episode.tokens), len(episode.tokens) + len(tokens))
                episode.tokens += tokens
                episode.logprobs += logprobs
                episode.turns += 1
                episode.longest_turn = max(episode.longest_turn, len(tokens))
                episode.truncated |= truncated
                play.reply = self._chat.text(tokens)

    def _request(self, play: _Rollout, order: RolloutRequest) -> GenerationRequest:
        episode, algorithm = play.episode, self._spec.algorithm
        digest = hashlib.blake2b(f"{play.name} {episode.turns}".encode(), digest_size=7).digest()
        return GenerationRequest(
            (*episode.prompt, *episode.tokens),
            int(min(algorithm.max_new_tokens, self._room(episode))),
            order.temperature,
            tuple(algorithm.stop),
            int.from_bytes(digest, "little"),
        )

    def _ask(self, calls: Sequence[tuple[_Rollout, Call]]) -> Iterator[tuple[_Rollout, Any]]:
        """The plays whose call succeeded, each with its value."""
        source = "the reward function" if self._spec.task.reward else "the environment"
        answers = self._pool.run([(play.slot, call) for play, call in calls])
        for (play, _), answer in zip(calls, answers, strict=True):
            if answer.bad_input:
                raise RowError(play.row.where, answer.bad_input)
            if answer.leak:
                play.group.leaks.append(f"{play.row.where}: {source} {answer.leak}")
            if answer.failure:
                play.failed = True
                play.group.failures.append(f"{play.row.where}: {source} {answer.failure}")
            else:
                yield play, answer.value


def _as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

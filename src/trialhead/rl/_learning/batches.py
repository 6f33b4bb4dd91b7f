"""From groups to the passes that each learner makes. Every learner works out the same plan for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trialhead.rl._records import Episode, Group
from trialhead.rl.algorithms import GRPO


class Example(NamedTuple):
    """Its weights are for each token. They hold the whole minibatch's divisor, so any split sums alike."""

    episode: Episode
    advantage: float
    weight: float
    kl_weight: float


MicroBatch = dict[tuple[int, ...], list[Example]]
"""Examples by their input. An episode's last token is no input, so one-token replies all share theirs."""


def weigh(groups: Sequence[Group], algorithm: GRPO, max_turns: int) -> list[Example]:
    scored: list[tuple[Episode, float]] = []
    for group in groups:
        if len(group.episodes) > 1:  # A lone survivor has nothing to be compared with.
            rewards = [each.reward - algorithm._length_penalty(each.longest_turn) for each in group.episodes]
            scored += zip(group.episodes, algorithm.advantages(rewards), strict=True)
    if algorithm._masks_truncated():
        scored = [(episode, advantage) for episode, advantage in scored if not episode.truncated]
    tokens = sum(len(episode.trained) for episode, _ in scored)
    examples = []
    for episode, advantage in scored:
        divisors = {
            "token_mean": tokens,
            "sequence_mean": len(scored) * len(episode.trained),
            "fixed_length": len(scored) * algorithm.max_new_tokens * max_turns,
        }
        weight, kl_weight = 1 / divisors[algorithm.reduction], 1 / divisors["sequence_mean"]
        examples.append(Example(episode, advantage, weight, kl_weight))
    return examples


def plan_passes(examples: Sequence[Example], learners: int, max_tokens: int) -> list[list[MicroBatch]]:
    """By rank. All get equally many, some of them empty, since each pass may hold a collective."""
    by_input: MicroBatch = {}
    for example in examples:
        by_input.setdefault((*example.episode.prompt, *example.episode.tokens[:-1]), []).append(example)
    longest_first = sorted(by_input, key=len, reverse=True)
    plans: list[list[MicroBatch]] = [[] for _ in range(learners)]
    for rank, plan in enumerate(plans):
        width = 0
        for tokens in longest_first[rank::learners]:
            if not plan or (len(plan[-1]) + 1) * width > max_tokens:
                plan.append({})
                width = len(tokens)
            plan[-1][tokens] = by_input[tokens]
    most = max(map(len, plans))
    return [plan + [{} for _ in range(most - len(plan))] for plan in plans]

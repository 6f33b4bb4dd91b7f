"""From groups to the passes that each learner makes. Every learner works out the same plan for itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from trialhead.rl._records import Episode, Group, TokenSequence
from trialhead.rl.algorithms import Algorithm


class Example(NamedTuple):
    """A sequence to train on. Its weights hold the whole minibatch's divisor, so any split sums alike."""

    sequence: TokenSequence
    advantages: Sequence[float]
    weight: float = 0.0
    kl_weight: float = 0.0


MicroBatch = dict[tuple[int, ...], list[Example]]
"""Examples by their input. A sequence's last token is no input, so one-token replies all share theirs."""


def minibatches(groups: Sequence[Group], algorithm: Algorithm, max_turns: int) -> list[list[Example]]:
    """Those with anything to train on."""
    size = algorithm.prompts_per_minibatch or algorithm.prompts_per_step
    # A lone episode has nothing to be compared with.
    compared = {place: group.episodes for place, group in enumerate(groups) if len(group.episodes) > 1}
    advantages = algorithm.token_advantages(list(compared.values())) if compared else []
    parts: dict[int, list[tuple[Episode, Sequence[float]]]] = {}
    for (place, episodes), of_group in zip(compared.items(), advantages, strict=True):
        for episode, values in zip(episodes, of_group, strict=True):
            if values is not None and len(values) != episode.sampled_tokens:
                raise ValueError(
                    f"token_advantages gave {len(values)} values for an episode of {episode.sampled_tokens} "
                    "sampled tokens. Give one for each."
                )
            if values is not None and len(values):
                parts.setdefault(place // size, []).append((episode, values))
    return [_weighed(part, algorithm, max_turns) for part in parts.values()]


def _weighed(
    scored: Sequence[tuple[Episode, Sequence[float]]], algorithm: Algorithm, max_turns: int
) -> list[Example]:
    tokens = sum(len(values) for _, values in scored)
    examples = []
    for episode, values in scored:
        divisors = {
            "token_mean": tokens,
            "sequence_mean": len(scored) * len(values),
            "fixed_length": len(scored) * algorithm.max_new_tokens * max_turns,
        }
        weights, left = (1 / divisors[algorithm.reduction], 1 / divisors["sequence_mean"]), iter(values)
        examples += [
            Example(sequence, list(itertools.islice(left, len(sequence.trained))), *weights)
            for sequence in episode.sequences
            if sequence.trained
        ]
    return examples


def plan_passes(
    examples: Sequence[Example], learners: int, max_tokens: int, max_padding: float = math.inf
) -> list[list[MicroBatch]]:
    """By rank. All get equally many, some of them empty, since each pass may hold a collective."""
    by_input: MicroBatch = {}
    for example in examples:
        sequence = example.sequence
        by_input.setdefault((*sequence.prompt, *sequence.tokens[: sequence.trained[-1]]), []).append(example)
    longest_first = sorted(by_input, key=len, reverse=True)
    plans: list[list[MicroBatch]] = [[] for _ in range(learners)]
    for rank, plan in enumerate(plans):
        width = padding = 0
        for tokens in longest_first[rank::learners]:
            padding += width - len(tokens)
            if not plan or (len(plan[-1]) + 1) * width > max_tokens or padding > max_padding:
                plan.append({})
                width, padding = len(tokens), 0
            plan[-1][tokens] = by_input[tokens]
    most = max(map(len, plans))
    return [plan + [{} for _ in range(most - len(plan))] for plan in plans]

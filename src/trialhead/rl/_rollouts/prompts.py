"""Draws prompts in a seeded order, and keeps as many batches under way as the staleness bound allows."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trialhead.rl._episodes.failures import settle
from trialhead.rl._records import Group
from trialhead.rl._rollouts.runner import RolloutRequest
from trialhead.rl._spec import RunSpec

if TYPE_CHECKING:
    from trialhead.rl._rollouts.placement import Pending, Rollouts


class PromptBatches:
    def __init__(self, spec: RunSpec, rollouts: Rollouts, rows: Sequence[int], position: int) -> None:
        self._spec, self._rollouts, self._rows = spec, rollouts, rows
        self.position = position  # Prompts consumed. Those under way are drawn again after a restart.
        self._under_way: deque[Pending] = deque()
        self._epoch, self._shuffled = -1, list[int]()

    def take(self, step: int) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and all that were sampled to find them."""
        algorithm = self._spec.algorithm
        sampled = self._next_batch(step)
        kept = [group for group in sampled if algorithm.select(group.episodes)]
        for _ in range(algorithm.sample_batches() - 1):
            if len(kept) >= algorithm.prompts_per_step or not any(group.episodes for group in sampled):
                break
            sampled = sampled + (more := self._next_batch(step))
            kept += [group for group in more if algorithm.select(group.episodes)]
        return kept[: algorithm.prompts_per_step], sampled

    def _next_batch(self, step: int) -> list[Group]:
        algorithm, bound = self._spec.algorithm, self._spec.max_staleness
        size = algorithm.prompts_per_step
        # Each step takes at least one batch, so one with `bound` before it is at most that stale in its turn.
        while len(self._under_way) <= min(bound, algorithm.steps - step):
            start = self.position + len(self._under_way) * size
            draws = tuple((number, self._row_at(number)) for number in range(start, start + size))
            request = RolloutRequest(draws, algorithm.samples_per_prompt, algorithm.temperature)
            self._under_way.append(self._rollouts.submit(request))
        groups = self._under_way.popleft()()
        settle(groups, self._spec.task)
        self.position += size
        if (oldest := min(group.version for group in groups)) < step - 1 - bound:
            raise RuntimeError(f"Step {step} got episodes of version {oldest}, past max_staleness={bound}.")
        return groups

    def _row_at(self, number: int) -> int:
        epoch, place = divmod(number, len(self._rows))
        if epoch != self._epoch:
            self._epoch, self._shuffled = epoch, list(self._rows)
            random.Random(f"{self._spec.seed} {epoch}").shuffle(self._shuffled)
        return self._shuffled[place]

"""Calls each reward as soon as the episodes that it needs have ended, and adds up the results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from trialhead.rl._envs.pool import SandboxPool
from trialhead.rl._envs.rewards import Reply, Score, Scorer
from trialhead.rl._envs.server import Answer, Call
from trialhead.rl._records import Episode


class Scored(Protocol):
    episode: Episode
    draw: int  # The same for the episodes of a group.

    def as_reply(self, in_full: bool) -> Reply: ...

    def accept(self, answer: Answer, who: str) -> bool:
        """Takes note of a leak or a failure. False if there is no value."""


class Scoring:
    def __init__(
        self, scorers: Sequence[Scorer], pool: SandboxPool, batch: Sequence[Scored], state: Mapping[str, Any]
    ) -> None:
        self._scorers, self._pool, self._batch, self._state = scorers, pool, batch, state
        self._groups: dict[int, list[Scored]] = {}
        for each in batch:
            self._groups.setdefault(each.draw, []).append(each)
        self._playing = Counter(each.draw for each in batch)
        self._values: dict[int, dict[int, float]] = {id(each): {} for each in batch}

    def ended(self, one: Scored) -> None:
        self._playing[one.draw] -= 1
        ready = {"reply": [one], "group": [], "batch": []}
        if not self._playing[one.draw]:
            del self._playing[one.draw]
            ready |= {"group": self._groups[one.draw], "batch": [] if self._playing else list(self._batch)}
        for index, scorer in enumerate(self._scorers):
            # Not by `failure`, which another reward may or may not have set by now.
            if scored := [each for each in ready[scorer.over] if id(each) in self._values]:
                self._call(index, scored, partial(self._take, index, scored, True))

    def failed(self, one: Scored) -> None:
        """Before its turns were over, so it has nothing to score."""
        del self._values[id(one)]
        self.ended(one)

    def add_up(self) -> None:
        for each in self._batch if self._scorers else ():
            episode, values = each.episode, self._values.get(id(each), {})
            counted = [(self._scorers[i], value) for i, value in values.items() if self._scorers[i].weight]
            terms = [scorer.weight * value for scorer, value in counted if not math.isnan(value)]
            episode.reward = math.fsum(terms)
            if not terms and not episode.failure:  # Left out, a reply that can't be scored would be free.
                each.accept(Answer(failure="returned None, so nothing scores it"), "every weighted reward")
                for scorer, _ in counted:
                    episode.metrics.pop(f"rewards/{scorer.name}", None)

    def _call(self, index: int, scored: Sequence[Scored], on_answer: Callable[[Answer], None]) -> None:
        scorer = self._scorers[index]
        replies = [each.as_reply(in_full=scorer.over != "reply") for each in scored]
        self._pool.submit(Call("score", (index, replies, self._state), scorer.is_async), on_answer)

    def _take(self, index: int, scored: Sequence[Scored], may_retry: bool, answer: Answer) -> None:
        scorer = self._scorers[index]
        if answer.failure and may_retry and len(scored) > 1:
            self._find_failures(index, scored, answer)
            return
        scores: list[Score] = answer.value
        for place, each in enumerate(scored):
            if each.accept(answer._replace(leak=None) if place else answer, scorer.title):
                value, metrics, extra = scores[place]
                self._values[id(each)][index] = value
                each.episode.metrics |= metrics | ({f"rewards/{scorer.name}": value} if scorer.name else {})
                each.episode.extra |= extra

    def _find_failures(self, index: int, scored: Sequence[Scored], first: Answer) -> None:
        """One bad reply must not sink the others. Those that pass alone are scored together again."""
        answers: dict[int, Answer] = {}

        def take(place: int, answer: Answer) -> None:
            answers[place] = answer
            if len(answers) < len(scored):
                return
            sound = [each for place, each in enumerate(scored) if not answers[place].failure]
            for place, each in enumerate(scored):
                if answers[place].failure:  # Where all do, the function may just need more than one.
                    each.accept(answers[place] if sound else first, self._scorers[index].title)
            if sound:
                self._call(index, sound, partial(self._take, index, sound, False))

        for place, each in enumerate(scored):
            self._call(index, [each], partial(take, place))

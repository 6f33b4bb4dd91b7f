"""What a failed episode earns, and how the user hears of it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence

from trialhead.rl._envs.task import Task
from trialhead.rl._notes import note
from trialhead.rl._records import Group
from trialhead.rl.errors import EpisodeError

_EMPTY_STEPS = 3
_MOST_KINDS = 20


def settle(groups: Sequence[Group], task: Task, evaluating: bool = False, lowest: float = math.inf) -> None:
    """Gives failed episodes their reward, and sets aside what can't be trained on.

    It needs the whole batch, or the result would depend on how that was shared out. `lowest` is a reward
    that is known from elsewhere.
    """
    episodes = [episode for group in groups for episode in group.played]
    if failed := [episode for episode in episodes if episode.failure]:
        sound = [episode for episode in episodes if not episode.failure]
        floor = _floor([lowest, *(episode.reward for episode in sound)])
        skips = task.on_failure == "skip" and not evaluating
        for scorer in () if skips else task.scorers:
            if scorer.name:  # Or a named reward's mean would be that of the survivors.
                name, sign = f"rewards/{scorer.name}", -1 if scorer.weight < 0 else 1
                worst = sign * _floor(sign * episode.metrics.get(name, math.nan) for episode in episodes)
                for episode in failed:
                    episode.metrics.setdefault(name, worst)
        for episode in failed:
            if isinstance(task.on_failure, str):
                episode.reward = math.nan if skips or math.isnan(floor) else min(floor, episode.reward)
            else:
                episode.reward = float(task.on_failure)
    for group in groups:
        played, group.episodes, group.skipped = group.played, [], []
        any_sound = not all(episode.failure for episode in played)
        for episode in played:
            is_usable = any_sound and episode.trained and not math.isnan(episode.reward)
            (group.episodes if is_usable else group.skipped).append(episode)


def _floor(rewards: Iterable[float]) -> float:
    """0, unless some reward is lower. NaN where none is known, since 0 might then be the best of all."""
    known = [reward for reward in rewards if math.isfinite(reward)]
    return min(0.0, *known) if known else math.nan


class FailureReporter:
    """Tells of each kind of fault once, and ends a run that has nothing to train on."""

    def __init__(self, task: Task, steps: int, redact: Callable[[str], str]) -> None:
        self._patience, self._redact = min(_EMPTY_STEPS, steps), redact
        self._outcome = {"lowest": "gets the lowest reward", "skip": "is left out"}.get(
            str(task.on_failure), f"gets the reward {task.on_failure}"
        )
        self._empty_steps = 0
        self._kinds: set[str] = set()

    def report(self, groups: Sequence[Group], step: int) -> None:
        """The metrics count them all."""
        for group in groups:
            for episode in group.played:
                if episode.failure and self._is_new(episode.failure):
                    told = f"An episode of step {step} failed, and {self._outcome}. {episode.failure}"
                    note("warning", "rl-episode-failed", self._redact(told), step=step)
            for code, message in group.notices:
                if self._is_new(message):
                    note("info" if code == "rl-role-recast" else "warning", code, message, step=step)

    def require_episodes(self, groups: Sequence[Group]) -> None:
        self._empty_steps = 0 if any(group.episodes for group in groups) else self._empty_steps + 1
        if self._empty_steps >= self._patience:
            failures = (episode.failure for group in groups for episode in group.skipped if episode.failure)
            raise EpisodeError(self._empty_steps, self._redact(next(failures)))

    def _is_new(self, text: str) -> bool:
        kind = re.sub(r"[\d.]+|'[^']*'", "", text.partition("\n")[0])
        if kind in self._kinds or len(self._kinds) >= _MOST_KINDS:
            return False
        self._kinds.add(kind)
        return True

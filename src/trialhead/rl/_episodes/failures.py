"""Reports lost episodes without flooding the user, and ends a run that has no others."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trialhead.rl._notes import note
from trialhead.rl._records import Group
from trialhead.rl.errors import EpisodeError

_EMPTY_STEPS = 3
_MOST_KINDS = 20


class FailureReporter:
    def __init__(self, steps: int) -> None:
        self._patience = min(_EMPTY_STEPS, steps)
        self._empty_steps = 0
        self._kinds: set[str] = set()

    def report(self, groups: Sequence[Group], step: int) -> None:
        """The first of each kind is told in full. The metrics count them all."""
        for group in groups:
            for failure in filter(self._is_new, group.failures):
                note(
                    "warning",
                    "rl-episode-failed",
                    f"An episode of step {step} is left out. {failure}",
                    step=step,
                )
            for leak in filter(self._is_new, group.leaks):
                message = f"{leak}. Its process was replaced, and its result stands."
                note("warning", "rl-environment-leak", message, step=step)

    def require_episodes(self, groups: Sequence[Group]) -> None:
        self._empty_steps = 0 if any(group.episodes for group in groups) else self._empty_steps + 1
        if self._empty_steps >= self._patience:
            raise EpisodeError(self._empty_steps, groups[0].failures[0])

    def _is_new(self, text: str) -> bool:
        kind = re.sub(r"[\d.]+|'[^']*'", "", text.partition("\n")[0])
        if kind in self._kinds or len(self._kinds) >= _MOST_KINDS:
            return False
        self._kinds.add(kind)
        return True

"""What `RLTrainer.plan()` finds out before any GPU is taken."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trialhead._model.errors import TrialheadError
from trialhead._model.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory that a run needs on each worker, and the settings that `fit()` will use. Print it.

    Args:
        device: "GPU" or "CPU", of the learners.
        episode_tokens: The longest episode that the estimate allows for.
        update_bytes: A learner's peak during an update. None if the model couldn't be traced.
        sampling_bytes: The peak while sampling, on a learner or on a rollout worker.
        limit_bytes: What a learner may use. None if that is not known here, as for a cluster's GPUs.
        settings: The values that the estimate is for.
        problem: Why the run doesn't fit, or None.
        advice: Changes, each of which would make it fit.
        notes: What else was tried, and what came of it.
    """

    device: str
    episode_tokens: int
    update_bytes: int | None
    sampling_bytes: int | None
    limit_bytes: float | None
    settings: Mapping[str, object]
    problem: str | None = None
    advice: Sequence[str] = ()
    notes: Sequence[str] = ()

    @property
    def peak_bytes(self) -> int | None:
        """The larger of the two peaks."""
        if self.update_bytes is None or self.sampling_bytes is None:
            return None
        return max(self.update_bytes, self.sampling_bytes)

    @property
    def fits(self) -> bool | None:
        """Whether the run fits, or None if the need or the limit is unknown."""
        if self.problem:
            return False
        return None if self.peak_bytes is None or self.limit_bytes is None else True

    def __str__(self) -> str:
        lines = []
        if self.update_bytes is not None and self.sampling_bytes is not None:
            limit = f", of {format_bytes(size)}" if (size := self.limit_bytes or math.inf) < math.inf else ""
            lines.append(
                f"Each {self.device} worker needs {format_bytes(self.update_bytes)} to update and "
                f"{format_bytes(self.sampling_bytes)} to sample{limit}, with episodes of up to "
                f"{self.episode_tokens:,} tokens."
            )
        lines.append(f"Settings: {', '.join(f'{name}={value!r}' for name, value in self.settings.items())}")
        if self.problem:
            lines.append(
                f"It doesn't fit: {self.problem}. {'Any of these would:' if self.advice else ''}".strip()
            )
            lines += [f"  {each}" for each in self.advice]
        return "\n".join([*lines, *self.notes])


class NotEnoughMemoryError(TrialheadError, ValueError):
    """No setting that was left open makes the run fit its workers' memory.

    Args:
        plan: Has the estimate, and the changes that would make it fit.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return f"{self.plan}\nTo run it all the same, give worker_memory=math.inf."

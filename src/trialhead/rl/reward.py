"""One of several rewards, with its settings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from trialhead._model.checks import check_choice
from trialhead.rl._checks import check_number


@dataclass(frozen=True)
class Reward:
    """A reward function with a weight, for `RLTrainer(reward={"name": rl.Reward(...)})`.

    Args:
        function: Takes `(completion, row)`, or lists as in TRL: `(completions, **columns)`. It may be async.
        weight: An episode earns the weighted sum of its rewards. With 0, this one is only logged.
        over: What a function of lists gets in one call: a prompt's "group", which is the default, or all of
            a worker's "batch".
    """

    function: Callable[..., Any]
    weight: float = 1.0
    _: KW_ONLY
    over: Literal["group", "batch"] | None = None

    def __post_init__(self) -> None:
        check_number("weight", self.weight, least=float("-inf"))
        check_choice("over", self.over, ("group", "batch", None))

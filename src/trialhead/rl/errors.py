"""The errors of RL training. One that arises in a worker is the cause inside `TrainingFailedError`."""

from __future__ import annotations

from trialhead._model.errors import TrialheadError


class RowError(TrialheadError, ValueError):
    """A row of a data set can't be used.

    Args:
        row: Which one, as "dataset[3]" or "train.jsonl, line 4".
        problem: What is wrong with it.
    """

    def __init__(self, row: str, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"{self.row}: {self.problem}"


class EpisodeError(TrialheadError, RuntimeError):
    """The reward function or the environment fails every time, so there is nothing to train on.

    Args:
        steps: In how many steps in a row every episode failed.
        example: The first failure.
    """

    def __init__(self, steps: int, example: str) -> None:
        super().__init__(steps, example)
        self.steps, self.example = steps, example

    def __str__(self) -> str:
        span = "a step" if self.steps == 1 else f"{self.steps} steps in a row"
        return f"Every episode of {span} failed, so there is nothing to train on. The first: {self.example}"

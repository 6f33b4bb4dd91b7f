"""What passes between those who sample and those who learn."""

from __future__ import annotations

from msgspec import Struct


class Episode(Struct):
    prompt: tuple[int, ...]
    tokens: list[int] = []  # After the prompt: replies as they were sampled, and observations between them.
    trained: list[int] = []  # The places in `tokens` that the model chose.
    logprobs: list[float] = []  # Of those, under the weights that chose them.
    reward: float = 0.0
    turns: int = 0
    longest_turn: int = 0
    truncated: bool = False
    metrics: dict[str, float] = {}


class Group(Struct):
    """The episodes of one prompt. Failed ones are left out."""

    row: int
    version: int  # Of the weights that sampled it.
    episodes: list[Episode] = []
    failures: list[str] = []
    leaks: list[str] = []

    def has_signal(self) -> bool:
        return len({episode.reward for episode in self.episodes}) > 1

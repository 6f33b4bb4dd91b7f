"""What passes between those who sample and those who learn."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class TokenSequence(Struct):
    """What one pass of the model covers."""

    prompt: tuple[int, ...]
    tokens: list[int] = []  # After the prompt: replies as they were sampled, and observations between them.
    trained: list[int] = []  # The places in `tokens` that the model chose.
    logprobs: list[float] = []  # Of those, under the weights that chose them.


class Episode(TokenSequence):
    """Where a chat template rewrites earlier turns, a new sequence starts. Its own fields are the last."""

    reward: float = 0.0  # NaN if it counts for nothing.
    turns: int = 0
    longest_turn: int = 0
    truncated: bool = False
    metrics: dict[str, float] = {}  # By the names that they are reported under. NaN is "doesn't apply".
    earlier: list[TokenSequence] = []
    failure: str | None = None
    sample: int = 0  # Its place in the group.
    transcript: str = ""  # The replies, and what came between them.
    extra: dict[str, Any] = {}  # What rewards gave to `log_extra`.

    @property
    def sequences(self) -> list[TokenSequence]:
        return [*self.earlier, self]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(sequence.trained) for sequence in self.sequences)


class Group(Struct):
    """The episodes of one prompt."""

    row: int
    version: int  # Of the weights that sampled it.
    episodes: list[Episode] = []
    skipped: list[Episode] = []  # Measured and stored, but not trained on.
    notices: list[tuple[str, str]] = []  # For the user: each is a finding's code and a message.

    @property
    def played(self) -> list[Episode]:
        return [*self.episodes, *self.skipped]

    def has_signal(self) -> bool:
        return len({episode.reward for episode in self.episodes}) > 1

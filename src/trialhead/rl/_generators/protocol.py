"""What a worker asks of any generator, and how weights travel to one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Protocol

from torch import Tensor

from trialhead.rl.generation import Completion, GenerationRequest

NamedWeights = Iterable[tuple[str, Tensor]]
"""The trained weights, whole, under the names of `named_parameters()`. They may come one at a time."""

BUCKET_BYTES = 256 << 20


class StreamingGenerator(Protocol):
    """Takes requests at any time, and gives each reply as it ends. Weights change only while it is idle."""

    lockstep: bool
    """Whether a step samples whole replies, so that it should be given all that it can have first."""

    def load_weights(self, weights: NamedWeights, version: int) -> None:
        """Reads `weights` to their end. Nothing that was cached under other weights is used again."""

    def sleep(self) -> None:
        """Frees what memory it can. `load_weights` and then `wake` must come before the next request."""

    def wake(self) -> None: ...

    def submit(self, episode: int, request: GenerationRequest, is_last: bool) -> None:
        """Unless `is_last`, it may keep a cache for the episode's next request, or until `release`."""

    def step(self) -> list[tuple[int, Completion]]:
        """Works for a moment, and returns the replies that have ended, each with its episode."""

    def release(self, episode: int) -> None: ...

    def close(self) -> None: ...


def in_buckets(weights: NamedWeights, most_bytes: int = BUCKET_BYTES) -> Iterator[dict[str, Tensor]]:
    """Each has one dtype. A weight that is over the limit has a bucket to itself."""
    bucket: dict[str, Tensor] = {}
    size, dtype = 0, None
    for name, weight in weights:
        if bucket and (size + weight.nbytes > most_bytes or weight.dtype != dtype):
            yield bucket
            bucket, size = {}, 0
        bucket[name], size, dtype = weight, size + weight.nbytes, weight.dtype
    if bucket:
        yield bucket

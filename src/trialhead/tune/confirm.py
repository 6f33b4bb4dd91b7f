"""The setting that takes the luck out of a sweep's best result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from trialhead._model.checks import check_count

MAX_RUNS = 10_000


@dataclass
class Confirm:
    """After the search, runs its leaders again in full under fresh seeds, the same for each leader.

    The winner has the best mean of those runs alone. See `ResultGrid.confirmed`. Each run's `random`, NumPy
    and torch are seeded, and a command's `{seed}` is filled in.

    Args:
        top: How many distinct configs run again.
        seeds: How often each runs. An interval needs two or more.
        seed_keys: The config keys that get the fresh seed, such as "model/random_state". By default,
            every key that is named "seed".

    Example:
        >>> config = tune.TuneConfig(metric="loss", mode="min", confirm=tune.Confirm(top=3, seeds=5))
    """

    top: int = 3
    seeds: int = 5
    _: KW_ONLY
    seed_keys: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.seeds, list | tuple | range):
            raise TypeError(f"seeds is {self.seeds!r}. Give how many to draw, such as seeds=5.")
        runs = check_count("top", self.top) * check_count("seeds", self.seeds, least=2)
        if runs > MAX_RUNS:
            raise ValueError(
                f"top={self.top} and seeds={self.seeds} make {runs:,} runs, and the limit is {MAX_RUNS:,}. "
                "Lower one of them."
            )
        keys = () if self.seed_keys is None else self.seed_keys
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise TypeError(f'seed_keys is {keys!r}. Give a list of config keys, such as ["random_state"].')

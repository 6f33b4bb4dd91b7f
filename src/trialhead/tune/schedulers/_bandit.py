"""PB2's model: a Gaussian process over score gains, in which older intervals count for less."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.spatial.distance import cdist

Array = NDArray[np.float64]

_ROWS_FOR_KERNEL_CHOICE = 150
_CANDIDATES = 256


@dataclass(frozen=True)
class _Kernel:
    """Rows are a time, a score and a position, each scaled to about [0, 1]."""

    length: float
    fading: float
    noise: float

    def between(self, first: Array, second: Array) -> Array:
        distance = cdist(first[:, 1:], second[:, 1:], "sqeuclidean") / (2 * self.length**2)
        covariance: Array = np.exp(-distance - self.fading * np.abs(first[:, :1] - second[:, 0]))
        return covariance

    def cholesky(self, rows: Array) -> Array:
        lower: Array = cho_factor(self.between(rows, rows) + self.noise * np.eye(len(rows)), lower=True)[0]
        return lower

    def misfit(self, rows: Array, gains: Array) -> float:
        """The negative log marginal likelihood, up to a constant."""
        lower = self.cholesky(rows)
        return float(gains @ cho_solve((lower, True), gains) / 2 + np.log(np.diag(lower)).sum())


def choose_position(
    intervals: Collection[tuple[list[float], float]],
    context: tuple[float, float],
    pending: Sequence[list[float]],
    seed: int,
) -> list[float]:
    """The point of the unit cube with the highest upper bound on the gain from `context`, a time and score.

    Each interval is `([time, score, *position], gain)`. Positions in `pending` are being tried already.
    """
    rows = np.array([row for row, _ in intervals])
    gains = np.array([gain for _, gain in intervals])
    finite = np.isfinite(gains)  # Values under which a trial diverged count as the worst.
    gains = np.where(finite, gains, gains[finite].min() if finite.any() else 0.0)
    gains = gains / (np.abs(gains).max() or 1.0)  # Squaring the gain of a diverged trial could overflow.
    gains = (gains - gains.mean()) / (gains.std() or 1.0)
    contexts = np.vstack([rows[:, :2], context])
    contexts -= contexts.min(axis=0)
    contexts /= np.where(contexts.max(axis=0) > 0, contexts.max(axis=0), 1.0)
    rows[:, :2], dimensions = contexts[:-1], rows.shape[1] - 2

    def in_context(positions: Array) -> Array:
        return np.hstack([np.tile(contexts[-1], (len(positions), 1)), positions])

    kernel = _choose_kernel(rows[-_ROWS_FOR_KERNEL_CHOICE:], gains[-_ROWS_FOR_KERNEL_CHOICE:])
    weights = cho_solve((kernel.cholesky(rows), True), gains)
    covered = np.vstack([rows, in_context(np.reshape(pending, (-1, dimensions)))])
    lower = kernel.cholesky(covered)
    optimism = math.sqrt(0.2 + max(0.0, math.log(0.4 * len(rows))))

    rng = np.random.default_rng(seed)
    candidates = rng.random((_CANDIDATES, dimensions))
    for step in (0.2, 0.05, 0.01, 0.0):
        covariance = kernel.between(covered, in_context(candidates))
        variance = 1 - (solve_triangular(lower, covariance, lower=True) ** 2).sum(axis=0)
        best = candidates[np.argmax(weights @ covariance[: len(rows)] + optimism * variance)]
        candidates = np.vstack([best, np.clip(rng.normal(best, step, (_CANDIDATES // 4, dimensions)), 0, 1)])
    return [float(share) for share in best]


def _choose_kernel(rows: Array, gains: Array) -> _Kernel:
    settings = itertools.product((0.15, 0.4, 1.0, 2.5), (0.1, 1.0, 5.0), (0.01, 0.1, 0.7))
    return min(itertools.starmap(_Kernel, settings), key=lambda kernel: kernel.misfit(rows, gains))

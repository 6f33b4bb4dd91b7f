"""The statistics that rules need beyond the standard library's."""

from __future__ import annotations

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple


def central_width(values: Sequence[float]) -> float:
    """From the lowest decile to the highest."""
    deciles = statistics.quantiles(values, n=10, method="inclusive") if len(values) > 1 else [0.0]
    return deciles[-1] - deciles[0]


def ranks(values: Sequence[float]) -> list[float]:
    """From 0. Equal values share the mean of their ranks. Importing SciPy's would take a second."""
    ordered = sorted(values)
    return [(bisect_left(ordered, item) + bisect_right(ordered, item) - 1) / 2 for item in values]


def rank_correlation(xs: Sequence[float], ys: Sequence[float]) -> float:
    """Spearman's. It is 0 where either side is constant."""
    try:
        return statistics.correlation(ranks(xs), ranks(ys))
    except statistics.StatisticsError:
        return 0.0


class Fit(NamedTuple):
    weights: list[float]
    covariance: list[list[float]]  # Of the weights.
    residuals: list[float]
    explained: float  # The share of the variance.


def least_squares(columns: Sequence[Sequence[float]], ys: Sequence[float]) -> Fit:
    """Needs more rows than columns, one of which is constant. A faint ridge copes with repeated ones."""
    import numpy as np

    x, y = np.array(columns, float).T, np.array(ys, float)
    inverse = np.linalg.pinv(x.T @ x + 1e-9 * np.eye(len(columns)), hermitian=True)
    weights = inverse @ (x.T @ y)
    residuals = y - x @ weights
    left, spread = float(residuals @ residuals), float(y.var() * len(y))
    covariance = inverse * left / (len(ys) - len(columns))
    return Fit(
        weights.tolist(), covariance.tolist(), residuals.tolist(), 1 - left / spread if spread else 0.0
    )

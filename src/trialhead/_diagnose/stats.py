"""The little statistics that rules need. In plain Python, so that a live run never has to import NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values)
    low, part = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(low)] * (1 - part) + ordered[int(low) + 1] * part if part else ordered[int(low)]


def median(values: Iterable[float]) -> float:
    return quantile(values, 0.5)


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def ranks(values: Sequence[float]) -> list[float]:
    """From 0. Equal values share the mean of their ranks."""
    places: dict[float, list[int]] = {}
    for place, item in enumerate(sorted(values)):
        places.setdefault(item, []).append(place)
    return [(places[item][0] + places[item][-1]) / 2 for item in values]


def rank_correlation(xs: Sequence[float], ys: Sequence[float]) -> float:
    """Spearman's. It is 0 where either side is constant."""
    centre = (len(xs) - 1) / 2
    dx, dy = ([rank - centre for rank in ranks(side)] for side in (xs, ys))
    scale = math.sqrt(dot(dx, dx) * dot(dy, dy))
    return dot(dx, dy) / scale if scale else 0.0


def dot(xs: Iterable[float], ys: Iterable[float]) -> float:
    return float(sum(map(mul, xs, ys)))


class Fit(NamedTuple):
    weights: list[float]
    covariance: list[list[float]]  # Of the weights.
    residuals: list[float]
    explained: float  # The share of the variance.


def least_squares(columns: Sequence[Sequence[float]], ys: Sequence[float]) -> Fit:
    """Needs more rows than columns, one of which is constant. A faint ridge copes with repeated ones."""
    size = len(columns)
    table = [
        [dot(a, b) + 1e-9 * (i == j) for j, b in enumerate(columns)] + [float(i == j) for j in range(size)]
        for i, a in enumerate(columns)
    ]
    for i in range(size):
        pivot = table[i][i] or 1e-9
        table[i] = [cell / pivot for cell in table[i]]
        for j in range(size):
            if j != i and (factor := table[j][i]):
                table[j] = [cell - factor * above for cell, above in zip(table[j], table[i], strict=True)]
    inverse, moments = [row[size:] for row in table], [dot(column, ys) for column in columns]
    weights = [dot(row, moments) for row in inverse]
    residuals = [y - dot(weights, row) for y, row in zip(ys, zip(*columns, strict=True), strict=True)]
    centre, left = mean(ys), dot(residuals, residuals)
    spread = sum((y - centre) * (y - centre) for y in ys)
    covariance = [[cell * left / (len(ys) - size) for cell in row] for row in inverse]
    return Fit(weights, covariance, residuals, 1 - left / spread if spread else 0.0)

"""Keeps a Gaussian process over a history, at a cost that stops growing with the history's length."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trialhead.tune.search.auto._axes import Array, Mask, Rows
from trialhead.tune.search.auto._gp import Posterior, fit_settings
from trialhead.tune.search.auto._history import History

# A long history is modelled by its best rows, its latest ones, and an even spread of the others.
_BEST, _LATEST, _SPREAD = 40, 24, 64
_MOST_PENDING = 64
_REFIT_GROWTH, _LONGEST_REFIT_GAP = 0.1, 25


def standardise(losses: Array) -> Array:
    """Mean 0 and variance 1, with a failure as bad as the worst loss."""
    finite = np.isfinite(losses)
    if not finite.any():
        return np.zeros(len(losses))
    scaled = losses / (np.abs(losses[finite]).max() or 1.0)  # Squares of huge losses would overflow.
    worst, best = scaled[finite].max(), scaled[finite].min()
    scaled[~finite] = worst if worst > best else worst + 1
    targets: Array = (scaled - scaled.mean()) / (scaled.std() or 1.0)
    return targets


def warp(losses: Array) -> Array:
    """Linear up to the median and logarithmic above it, so that a few disasters don't flatten the rest."""
    finite = losses[np.isfinite(losses)]
    if not len(finite) or finite.min() == finite.max():
        return standardise(losses)
    gaps = losses / 2 - finite.min() / 2
    unit = np.median(gaps[np.isfinite(gaps) & (gaps > 0)])
    return standardise(np.minimum(gaps, unit) / unit + np.log(np.maximum(gaps, unit)) - np.log(unit))


class Surrogate:
    def __init__(self, history: History, categorical: Mask, transform: Callable[[Array], Array]) -> None:
        self._history, self._categorical, self._transform = history, categorical, transform
        self._refit_at = 0.0
        self._losses_to_fit: Array | None = None
        self._settings = np.empty(0)

    def schedule_refit(self) -> None:
        """Notes the losses that the next fit will see. Call it for every suggestion, made or replayed.

        A replay therefore fits nothing, and still leads to the same fit.
        """
        reported = self._history.reported
        if reported and reported >= self._refit_at:
            self._refit_at = reported + min(_REFIT_GROWTH * reported, _LONGEST_REFIT_GAP)
            self._losses_to_fit = self._history.comparable_losses()

    def spread(self) -> float:
        """The standard deviation of the losses that `global_model` models."""
        losses = self._history.comparable_losses()
        modelled = losses[_representatives(losses)]
        finite = modelled[np.isfinite(modelled)]
        return float(len(finite) and np.minimum(modelled, finite.max()).std()) or 1.0

    def global_model(self) -> Posterior:
        losses = self._history.comparable_losses()
        rows = _representatives(losses)
        return self._posterior(rows, losses, self._fitted_settings())

    def local_model(self, count: int) -> tuple[Posterior, Array, Array] | None:
        """A model of only the `count` trials nearest the best one, and the corners of the box that they span.

        It sees differences that are lost beside those of the whole space. None if nothing is left to find.
        """
        losses, categorical = self._history.comparable_losses(), self._categorical
        known = np.flatnonzero(~np.isnan(losses))
        points = np.nan_to_num(self._history.points[known], nan=0.5)
        centre = points[np.argmin(losses[known])]
        gaps = np.where(categorical, points != centre, np.abs(points - centre))
        length_scales = np.exp(self._fitted_settings()[:-2])
        nearest = np.argsort(((gaps / length_scales) ** 2).sum(axis=1), kind="stable")[:count]
        reach = gaps[nearest].max(axis=0)
        rows = known[nearest]
        if reach.max() < 1e-5 or np.all(losses[rows] == losses[rows[0]]):
            return None
        reach[categorical | (reach == 0)] = 1.0
        low, high = np.maximum(centre - reach, 0.0), np.minimum(centre + reach, 1.0)
        targets = self._transform(losses[rows])
        settings = fit_settings(self._history.points[rows], targets, categorical, high - low)
        return self._posterior(rows, losses, settings), low, high

    def _posterior(self, rows: Rows, losses: Array, settings: Array) -> Posterior:
        points = self._history.points
        pending = points[np.isnan(losses)][-_MOST_PENDING:]
        return Posterior(points[rows], self._transform(losses[rows]), self._categorical, settings, pending)

    def _fitted_settings(self) -> Array:
        self.schedule_refit()
        if (losses := self._losses_to_fit) is not None:
            rows = _representatives(losses)
            targets = self._transform(losses[rows])
            self._settings = fit_settings(self._history.points[rows], targets, self._categorical)
            self._losses_to_fit = None
        return self._settings


def _representatives(losses: Array) -> Rows:
    known = np.flatnonzero(~np.isnan(losses))
    if len(known) <= _BEST + _LATEST + _SPREAD:
        return known
    older = known[:-_LATEST]
    ranked = older[np.argsort(losses[older], kind="stable")]
    spread = np.linspace(_BEST, len(ranked) - 1, _SPREAD).astype(int)
    return np.concatenate([ranked[:_BEST], ranked[spread], known[-_LATEST:]])

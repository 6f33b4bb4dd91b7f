"""Search under several objectives: a Gaussian process for each, and the expected gain in hypervolume."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from trialhead.tune.search.auto._acquire import climb
from trialhead.tune.search.auto._axes import Array, Mask, Rows
from trialhead.tune.search.auto._cube import Cube
from trialhead.tune.search.auto._gp import Posterior, fit_settings
from trialhead.tune.search.auto._history import FrontHistory

# A long history is modelled by a spread of its front, its latest rows, and a spread of the others.
_MOST_MODELLED, _FRONT, _LATEST = 80, 40, 12
_MOST_FITTED = 56
_MOST_PENDING = 32
_MOST_LEVELS, _MOST_BOXES = 160, 192  # Of the front that the gain is measured against, over all objectives.
_WEIGHTINGS = 64
_REFIT_GROWTH, _LONGEST_REFIT_GAP = 0.1, 25
_MOST_SORTED = 200  # Rows whose exact front is found, under three or more objectives.
# In units of the front's extent: up to where a result counts, and from where losses are compressed.
_REFERENCE, _KNEE = 1.25, 2.0
_WIDEN_EVERY = 3  # So often a result counts up to the worst, which draws the search beyond the front's ends.


def front_rows(losses: Array) -> Rows:
    """Those that no other row beats, and one of equal rows. In the order of the first column."""
    left, front = np.lexsort(losses.T[::-1]), []
    if losses.shape[1] == 2:
        seconds = losses[left, 1]
        return np.extract(seconds < np.minimum.accumulate(np.append(math.inf, seconds))[:-1], left)
    columns = np.ascontiguousarray(losses[left].T)
    while len(left):
        front.append(left[0])
        stays = (columns < columns[:, :1]).any(axis=0)
        left, columns = left[stays], columns[:, stays]
    return np.array(front, dtype=int)


class OpenRegion:
    """All that lies below `reference` and that no point of `front` beats, cut into boxes."""

    def __init__(self, front: Array, reference: Array) -> None:
        front = np.minimum(front, reference)
        count = len(reference)
        # A box's corners are places in `_levels`. Place 0 stands for minus infinity.
        self._levels = np.sort(np.vstack([front, reference]), axis=0).T
        places = np.column_stack([np.searchsorted(self._levels[at], front[:, at]) for at in range(count)]) + 1
        edges = np.column_stack([2 * self._levels[:, 0] - reference, self._levels])
        low, high = np.zeros((1, count), dtype=int), np.full((1, count), len(front) + 1)
        before, at = np.tri(count, k=-1, dtype=bool), np.eye(count, dtype=bool)
        for place in places[np.argsort(places[:, -1], kind="stable")]:
            # A box that it reaches leaves a piece for each axis: below it there, above it on those before.
            hit = (place < high).all(axis=1)
            lows = np.where(before, np.maximum(low[hit], place)[:, None], low[hit, None]).reshape(-1, count)
            highs = np.where(at, place, high[hit, None]).reshape(-1, count)
            real = (lows < highs).all(axis=1)
            low, high = np.concatenate([low[~hit], lows[real]]), np.concatenate([high[~hit], highs[real]])
            if len(low) > 2 * _MOST_BOXES:
                low, high = _largest(low, high, edges)
        self._low, self._high = _largest(low, high, edges)

    def expected_gain(self, means: Array, deviations: Array) -> Array:
        """The volume that a result is expected to take from it. Each objective has a row."""
        volumes = np.ones((len(self._low), means.shape[1]))
        below = np.zeros((self._levels.shape[1] + 1, means.shape[1]))
        for axis, levels in enumerate(self._levels):
            z = np.maximum((levels[:, None] - means[axis]) / deviations[axis], -20.0)
            below[1:] = deviations[axis] * (z * special.ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
            volumes *= below[self._high[:, axis]] - below[self._low[:, axis]]
        gains: Array = volumes.sum(axis=0)
        return gains


def _largest(low: Rows, high: Rows, edges: Array) -> tuple[Rows, Rows]:
    """Many objectives make too many boxes. Without the smallest, the gain is a little too low."""
    axes = np.arange(len(edges))
    kept = np.argsort(-(edges[axes, high] - edges[axes, low]).prod(axis=1), kind="stable")[:_MOST_BOXES]
    return low[kept], high[kept]


def _contenders(gaps: Array) -> Rows:
    """Of many rows: the latest, the best in each objective, and the best under many weightings of them."""
    count, objectives = gaps.shape
    if objectives == 2 or count <= _MOST_SORTED:
        return np.arange(count)
    columns = np.ascontiguousarray((gaps / (np.median(gaps, axis=0) + 1e-12)).T)
    weights = 1 / np.random.default_rng(0).dirichlet(np.ones(objectives), _WEIGHTINGS)
    best = [(columns * it[:, None]).max(axis=0).argmin() for it in weights]
    return np.unique([*best, *gaps.argmin(axis=0), *range(count - _WEIGHTINGS, count)])


class _Scaled:
    """Some losses as the models see them. The front spans 0 to 1, and far beyond that they grow slowly.

    A failure is as bad as the worst in every objective.
    """

    def __init__(self, losses: Array) -> None:
        self.known = np.flatnonzero(~np.isnan(losses[:, 0]))
        sound = np.flatnonzero(np.isfinite(losses[:, 0]))
        scaled = losses / np.maximum(np.abs(losses[sound]).max(axis=0), 1e-300)  # Lest a difference overflow.
        gaps = scaled - scaled[sound].min(axis=0)
        contenders = sound[_contenders(gaps[sound])]
        self.front = contenders[front_rows(gaps[contenders])]
        # A front of one or two points says little about how far the true one reaches.
        extent = np.maximum(gaps[self.front].max(axis=0), np.median(gaps[sound], axis=0))
        gaps /= np.where(extent > 0, extent, np.maximum(gaps[sound].max(axis=0), 1e-12))
        self.values = np.minimum(gaps, _KNEE) + _KNEE * np.log(np.maximum(gaps, _KNEE) / _KNEE)
        self.values[np.isinf(losses[:, 0])] = np.maximum(self.values[sound].max(axis=0), _REFERENCE)

    def rows(self, most: int) -> Rows:
        if len(self.known) <= most:
            return self.known
        share = most / _MOST_MODELLED
        first = np.union1d(_spread(self.front, int(share * _FRONT)), self.known[-int(share * _LATEST) :])
        return np.union1d(first, _spread(np.setdiff1d(self.known, first), most - len(first)))


def _spread(rows: Rows, count: int) -> Rows:
    return rows if len(rows) <= count else rows[np.linspace(0, len(rows) - 1, count).astype(int)]


class FrontSurrogate:
    def __init__(self, history: FrontHistory, categorical: Mask) -> None:
        self._history, self._categorical = history, categorical
        self._refit_at = [0.0] * history.objectives
        self._losses_to_fit: dict[int, Array] = {}  # By objective.
        self._settings: dict[int, Array] = {}

    def schedule_refit(self) -> None:
        """As `Surrogate`'s. After the first, a suggestion refits only one objective, which keeps it quick."""
        history = self._history
        turn, reported = len(history) % history.objectives, history.reported
        for objective, due_at in enumerate(self._refit_at):
            if reported >= due_at and (objective == turn or not due_at) and history.has_contrast():
                self._refit_at[objective] = reported + min(_REFIT_GROWTH * reported, _LONGEST_REFIT_GAP)
                self._losses_to_fit[objective] = history.comparable_rows()

    def ranked(self, cube: Cube, rng: np.random.Generator) -> Array:
        """Points, from the one that is expected to add most to the front."""
        losses, points = self._history.comparable_rows(), self._history.points
        scaled = _Scaled(losses)
        rows, pending = scaled.rows(_MOST_MODELLED), points[np.isnan(losses[:, 0])][-_MOST_PENDING:]
        centres, spreads = scaled.values[rows].mean(axis=0), scaled.values[rows].std(axis=0) + 1e-12
        targets = (scaled.values[rows] - centres) / spreads
        models = [
            Posterior(points[rows], targets[:, at], self._categorical, settings, pending)
            for at, settings in sorted(self._fitted_settings().items())
        ]

        def predict(where: Array) -> tuple[Array, Array]:
            means, deviations = map(np.array, zip(*(model.predict(where) for model in models), strict=True))
            return centres[:, None] + spreads[:, None] * means, spreads[:, None] * deviations

        # With noise, the front that was seen is partly luck. The models' own is the one to beat.
        most = max(_MOST_LEVELS // len(models), 16)
        tried = np.vstack([points[np.union1d(rows, _spread(scaled.front, most))], pending])
        fitted = predict(tried)[0].T
        front = _spread(front_rows(fitted), most)
        reference = np.full(len(models), _REFERENCE)
        if len(self._history) % _WIDEN_EVERY == 0:
            reference = np.maximum(reference, scaled.values[rows].max(axis=0) * 1.1)
        region = OpenRegion(fitted[front], reference)
        reach = np.minimum(np.min([model.length_scales for model in models], axis=0), 1.0)
        return climb(lambda where: region.expected_gain(*predict(where)), tried[front], reach, cube, rng)

    def _fitted_settings(self) -> dict[int, Array]:
        self.schedule_refit()
        for objective, losses in self._losses_to_fit.items():
            scaled = _Scaled(losses)
            values = scaled.values[rows := scaled.rows(_MOST_FITTED), objective]
            targets = (values - values.mean()) / (values.std() + 1e-12)
            self._settings[objective] = fit_settings(self._history.points[rows], targets, self._categorical)
        self._losses_to_fit.clear()
        return self._settings

"""Standard problems with several objectives, all minimised, on the unit cube.

As published, ZDT is solved on an edge and DTLZ in the centre. Here each seed moves the solution elsewhere.
"""

from collections.abc import Callable
from typing import NamedTuple

import moocore
import numpy as np


class Problem(NamedTuple):
    size: int
    along: int  # The first so many inputs move along the front. The others lead to it.
    losses: Callable  # Of those two groups of columns. Each of the second is best at 0.
    held_out: bool = False  # No constant of the searcher was chosen on it.

    def shifted(self, seed):
        best = np.random.default_rng([seed, self.size]).uniform(0.15, 0.85, self.size - self.along)

        def losses(points):
            away = np.abs(points[:, self.along :] - best) / np.maximum(best, 1 - best)
            return np.column_stack(self.losses(points[:, : self.along], away))

        return losses

    def front(self):
        """By dense sampling."""
        points = np.random.default_rng(0).random((200_000, self.size))
        away = points[:, self.along :] * (self.along == 0)
        return moocore.filter_dominated(np.column_stack(self.losses(points[:, : self.along], away)))


def zdt(shape):
    def losses(along, away):
        first, g = along[:, 0], 1 + 9 * away.mean(axis=1)
        return first, g * shape(first, first / g)

    return losses


def sphere(angles, g):
    radius, losses = 1 + g, []
    for angle in angles.T * np.pi / 2:
        losses.append(radius * np.sin(angle))
        radius = radius * np.cos(angle)
    return [radius, *reversed(losses)]


def dtlz2(along, away):
    return sphere(along, ((away / 2) ** 2).sum(axis=1))


def dtlz5(along, away):
    g = ((away / 2) ** 2).sum(axis=1)
    return sphere(np.column_stack([along[:, 0], (1 + 2 * g * along[:, 1]) / (2 + 2 * g)]), g)


def dtlz7(along, away):
    g = 2 + 9 * away.mean(axis=1)
    return [*along.T, 3 * g - (along * (1 + np.sin(3 * np.pi * along))).sum(axis=1)]


def branin_currin(_, away):
    u, v = away[:, 0], np.maximum(1 - away[:, 1], 1e-9)
    x, y = 15 * u - 5, 15 * v
    branin = (y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2
    branin += 10 * (1 - 1 / (8 * np.pi)) * np.cos(x) + 10
    ratio = np.polyval([2300, 1900, 2092, 60], u) / np.polyval([100, 500, 4, 20], u)
    return branin, (1 - np.exp(-0.5 / v)) * ratio


def kursawe(along, _):
    x = 10 * along - 5
    first = -10 * np.exp(-0.2 * np.hypot(x[:, :-1], x[:, 1:])).sum(axis=1)
    return first, (np.abs(x) ** 0.8 + 5 * np.sin(x**3)).sum(axis=1)


def network(along, away):
    """Error against latency, as in a sweep: whole layers, a heavy tail, and an input that does nothing."""
    cost = (1 + np.floor(6 * along[:, 0])) * 2 ** (6 * along[:, 1])
    return 0.05 + 0.5 * cost**-0.4 + np.expm1(3 * away[:, 0] ** 2) / 5 + 0.1 * away[:, 1] ** 2, 1 + cost / 10


PROBLEMS = {
    "ZDT1": Problem(5, 1, zdt(lambda f, r: 1 - np.sqrt(r))),
    "ZDT2": Problem(4, 1, zdt(lambda f, r: 1 - r**2)),
    "DTLZ2, 2": Problem(6, 1, dtlz2),
    "DTLZ2, 3": Problem(5, 2, dtlz2),
    "Branin-Currin": Problem(2, 0, branin_currin),
    "ZDT3": Problem(4, 1, zdt(lambda f, r: 1 - np.sqrt(r) - r * np.sin(10 * np.pi * f)), True),
    "DTLZ5, 3": Problem(6, 2, dtlz5, True),
    "DTLZ7, 3": Problem(4, 2, dtlz7, True),
    "Kursawe": Problem(3, 3, kursawe, True),
    "Network": Problem(5, 2, network, True),
}

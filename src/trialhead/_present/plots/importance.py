"""How much each parameter decides a trial's place in the ranking.

The forest is grown here, all trees a level at a time: importing scikit-learn's takes longer than this runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trialhead._diagnose.stats import ranks

MIN_TRIALS = 15
MIN_EXPLAINED = 0.1
FOLDS, TREES, DEPTH, LEAF = 3, 20, 10, 2
SHUFFLED_ROWS, MAX_SHUFFLES = 500, 8  # For each parameter in each fold.


def importance(table: list[list[float | None]], scores: list[float]) -> dict[str, Any]:
    """Permutation importance in a random forest, on trials that the forest has not seen.

    It predicts ranks, so that one diverged trial can't decide the answer. `shares` is None where the
    forest predicts too little for them to mean anything.
    """
    answer = {"trials": len(scores), "needs": MIN_TRIALS, "explained": None, "shares": None}
    if len(scores) < MIN_TRIALS or not table[0]:
        return answer
    if len(set(scores)) < 2:
        return answer | {"explained": 0.0}
    import numpy as np

    # Trees see only order. A parameter that a trial lacks comes before all values.
    x = np.array([ranks([-np.inf if it is None else it for it in its]) for its in zip(*table, strict=True)])
    y, random = np.array(ranks(scores)), np.random.default_rng(0)
    folds = random.permutation(len(y)) % FOLDS
    error, shuffled_errors = 0.0, np.zeros(len(x))
    for fold in range(FOLDS):
        predict = _forest(x[:, folds != fold], y[folds != fold], random)
        unseen, truth = x[:, folds == fold], y[folds == fold]
        error += np.square(predict(unseen) - truth).sum()
        shuffles = min(MAX_SHUFFLES, -(-SHUFFLED_ROWS // len(truth)))
        for column, values in enumerate(x):
            copies = np.tile(unseen, shuffles)
            copies[column] = random.choice(values, copies.shape[1])
            shuffled_errors[column] += np.square(predict(copies) - np.tile(truth, shuffles)).sum() / shuffles
    explained = max(0.0, float(1 - error / np.square(y - y.mean()).sum()))
    gains = np.maximum(shuffled_errors - error, 0)
    is_telling = explained >= MIN_EXPLAINED and gains.sum() > 0
    return answer | {"explained": explained, "shares": (gains / gains.sum()).tolist() if is_telling else None}


def _forest(x: Any, y: Any, random: Any) -> Callable[[Any], Any]:
    """Extremely randomized trees: each node takes the best of one random cut for each row of `x`.

    Node n has the children 2n and 2n + 1 on the next level. One that can't be cut sends all to the first.
    """
    import numpy as np

    levels: list[tuple[Any, Any]] = []  # For each node, the parameter that it tests, and the cut.
    xs, ys, nodes = np.tile(x, TREES), np.tile(y, TREES), np.arange(TREES).repeat(len(y))
    for level in range(DEPTH):
        size = TREES << level
        count, total = np.bincount(nodes, None, size), np.bincount(nodes, ys, size)
        member, order = np.zeros(size, int), random.permutation(len(nodes))
        member[nodes[order]] = order
        best, tested, cuts = np.zeros(size), np.zeros(size, int), np.full(size, np.inf)
        for column, values in enumerate(xs):
            cut = (np.bincount(nodes, values, size) / count.clip(1) + values[member]) / 2
            sides = 2 * nodes + (values > cut[nodes])
            above, their_total = (np.bincount(sides, it, 2 * size)[1::2] for it in (None, ys))
            gain = np.square(their_total * count - total * above) / (above * (count - above)).clip(1)
            wins = (gain > best) & (above >= LEAF) & (count - above >= LEAF)
            best[wins], tested[wins], cuts[wins] = gain[wins], column, cut[wins]
        levels.append((tested, cuts))
        nodes = 2 * nodes + (xs[tested[nodes], np.arange(len(nodes))] > cuts[nodes])
    means = np.bincount(nodes, ys) / np.bincount(nodes).clip(1)

    def predict(x: Any) -> Any:
        trials, nodes = np.arange(x.shape[1]), np.arange(TREES)[:, None]
        for tested, cuts in levels:
            nodes = 2 * nodes + (x[tested[nodes], trials] > cuts[nodes])
        return means[nodes].mean(axis=0)

    return predict

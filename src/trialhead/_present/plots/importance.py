"""How much each parameter decides a trial's place in the ranking.

The forest is grown here, all trees a level at a time: importing scikit-learn's takes longer than this runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from trialhead._diagnose.stats import ranks

MIN_TRIALS = 15
MIN_EXPLAINED = 0.1
BY_LUCK = 5  # Of pure noise in n trials, a forest seldom explains more than this over n.
FOLDS, TREES, DEPTH, LEAF = 3, 20, 10, 2
SHUFFLED_ROWS, MAX_SHUFFLES = 500, 8  # For each parameter in each fold.


def importance(
    table: list[list[float | None]], scores: list[float], unordered: Sequence[int] = ()
) -> dict[str, Any]:
    """Permutation importance in a random forest, on trials that the forest has not seen.

    It predicts ranks, so that one diverged trial can't decide the answer. `shares` is None where the
    forest predicts too little for them to mean anything. The columns `unordered` hold numbers that only name
    a choice.
    """
    answer = {"trials": len(scores), "needs": MIN_TRIALS, "explained": None, "shares": None}
    if len(scores) < MIN_TRIALS or not table[0]:
        return answer
    if len(set(scores)) < 2:
        return answer | {"explained": 0.0}
    import numpy as np

    # Trees see only order. A parameter that a trial lacks comes before all values.
    columns = zip(*table, strict=True)
    ranked = np.array([ranks([-np.inf if it is None else it for it in its]) for its in columns])
    y, random = np.array(ranks(scores)), np.random.default_rng(0)
    folds = random.permutation(len(y)) % FOLDS
    error, shuffled_errors = 0.0, np.zeros(len(ranked))
    for fold in range(FOLDS):
        x = ranked.copy()
        for column in unordered:
            x[column] = _by_merit(x[column], y, folds != fold)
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
    is_telling = explained >= max(MIN_EXPLAINED, BY_LUCK / len(y)) and gains.sum() > 0
    return answer | {"explained": explained, "shares": (gains / gains.sum()).tolist() if is_telling else None}


def _by_merit(choices: Any, y: Any, is_seen: Any) -> Any:
    """Each choice as the mean rank of its seen trials, so that one cut parts the good from the bad."""
    import numpy as np

    _, codes = np.unique(choices, return_inverse=True)
    return np.divide(np.bincount(codes, (y - y.mean()) * is_seen), np.bincount(codes, is_seen) + 1)[codes]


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

"""Checks that a gang's ranks fit one LightGBM model together, and combines their scores."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trialhead._worker.session import Session

_shared: weakref.WeakKeyDictionary[Any, Session] = weakref.WeakKeyDictionary()  # Boosters of a whole gang.


@contextlib.contextmanager
def checking_boosters(session: Session) -> Iterator[None]:
    """Checks each booster as it is made, since LightGBM has no hook and the loop may use no callback."""
    import lightgbm

    booster: Any = lightgbm.Booster
    create = booster.__init__

    @functools.wraps(create)
    def checked(self: Any, params: Any = None, train_set: Any = None, *args: Any, **kwargs: Any) -> None:
        params = params or {}
        if train_set is None or session.launch.ranks.world_size == 1 or params.get("num_machines") == 1:
            create(self, params, train_set, *args, **kwargs)
            return
        _check_parallel(params)
        create(self, params, train_set, *args, **kwargs)
        _check_bins(session, self)
        _shared[self] = session

    booster.__init__ = checked
    try:
        yield
    finally:
        booster.__init__ = create


def _check_parallel(params: dict[str, Any]) -> None:
    aliases = ("tree_learner", "tree", "tree_type", "tree_learner_type")
    learner = next((str(params[alias]).lower() for alias in aliases if params.get(alias)), "serial")
    if learner == "serial" or "machines" not in params:
        cause = "tree_learner is 'serial'" if learner == "serial" else "params has no machines"
        raise ValueError(
            f"Each worker would fit a LightGBM model of its own, since {cause}. To fit one model on all "
            "rows, add tree_learner='data_parallel', pre_partition=True and **get_network_params() to "
            "params. For a model that is meant to be this worker's own, add num_machines=1."
        )


def _check_bins(session: Session, booster: Any) -> None:
    """Refuses ranks whose bins differ: LightGBM would add up their histograms without checking."""
    data = booster.train_set
    ranges = booster.dump_model(num_iteration=1)["feature_infos"]
    counts = [data.feature_num_bin(feature) for feature in range(data.num_feature())]
    if len(set(session.all_gather("lightgbm.train", repr((ranges, counts))))) > 1:
        raise ValueError(
            "The workers' LightGBM data sets have different features or bins, so they can't fit one model. "
            "Give all the same columns, and don't call Dataset.construct(): lightgbm.train shares the bins."
        )


def combine_scores(booster: Any, results: list[Any]) -> None:
    """Replaces this rank's scores with those of all rows, in place, so that all ranks stop early alike."""
    if (session := _shared.get(booster)) is None:
        return
    sets = dict(zip(booster.name_valid_sets, booster.valid_sets, strict=True))
    mine = {
        (data, name): (float(value), _weight(sets.get(data, booster.train_set), name))
        for data, name, value, *_ in results
    }
    ranks = session.all_gather("lightgbm.train", mine)
    for index, result in enumerate(results):
        data, name, _, *rest = result
        fields = (data, name, _combined(name, [r[data, name] for r in ranks if (data, name) in r]), *rest)
        results[index] = type(result)(*fields) if hasattr(result, "_fields") else fields


def _weight(data: Any, metric: str) -> float:
    if metric.startswith(("ndcg@", "map@")):
        return len(data.get_group())
    weights = data.get_weight()
    return float(data.num_data() if weights is None else weights.sum(dtype=float))


def _combined(metric: str, parts: list[tuple[float, float]]) -> float:
    if len(set(parts)) == 1:  # Every rank has the whole data set.
        return parts[0][0]
    if metric == "gamma_deviance":  # The one metric that is a sum.
        return sum(value for value, _ in parts)
    power = 2 if metric == "rmse" else 1
    mean = sum(value**power * weight for value, weight in parts) / sum(weight for _, weight in parts)
    return float(mean ** (1 / power))

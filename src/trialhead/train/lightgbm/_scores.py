"""Turns each rank's LightGBM scores into those that one process would have on all rows."""

from __future__ import annotations

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from trialhead._worker.session import Session

_NO_MEANS = ("auc", "auc_mu", "average_precision", "r2")  # These need every row's prediction.
_FIELDS = ("label", "weight", "group", "position")
_CALL = "lightgbm.train"


class _Evaluation(NamedTuple):
    predictions: Any
    functions: list[Callable[..., Any]]  # The user's own metrics.
    own_scores: int  # How many they gave. They come after LightGBM's.


class _Shared(NamedTuple):
    session: Session
    evaluations: dict[int, _Evaluation]  # The latest of each data set, by its id.
    fields: dict[str, dict[str, Any]]  # Of all ranks' rows, by the data set's name.


_shared: weakref.WeakKeyDictionary[Any, _Shared] = weakref.WeakKeyDictionary()  # Boosters of a whole gang.


def share(booster: Any, session: Session) -> None:
    _shared[booster] = _Shared(session, {}, {})


@contextlib.contextmanager
def keeping_predictions(booster_class: Any) -> Iterator[None]:
    """LightGBM shows a callback neither the predictions nor the user's metric functions."""

    def keeping(evaluate: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(evaluate)
        def evaluate_and_keep(self: Any, feval: Any = None) -> Any:
            if (shared := _shared.get(self)) is None:
                return evaluate(self, feval)
            functions = [it for it in ([feval] if callable(feval) else feval or ()) if it is not None]

            def keep(predictions: Any, data: Any) -> list[Any]:
                kept = predictions.copy()
                scores = _own_scores(functions, predictions, data)
                shared.evaluations[id(data)] = _Evaluation(kept, functions, len(scores))
                return scores

            return evaluate(self, keep)

        return evaluate_and_keep

    originals = {name: getattr(booster_class, name) for name in ("eval_train", "eval_valid")}
    with contextlib.ExitStack() as undo:
        for name, original in originals.items():
            undo.callback(setattr, booster_class, name, original)
            setattr(booster_class, name, keeping(original))
        yield


def _own_scores(functions: list[Callable[..., Any]], predictions: Any, data: Any) -> list[Any]:
    returned = (function(predictions, data) for function in functions)
    return [score for it in returned for score in (it if isinstance(it, list) else [it])]


def combine_scores(booster: Any, results: list[Any]) -> None:
    """Replaces this rank's scores with those of all rows, in place, so that all ranks stop early alike."""
    if (shared := _shared.get(booster)) is None:
        return
    sets = dict(zip(booster.name_valid_sets, booster.valid_sets, strict=True))
    mine: dict[str, tuple[int, bool, list[tuple[str, float, float]]]] = {}
    for name in dict.fromkeys(result[0] for result in results):
        data = sets.get(name, booster.train_set)
        predictions, _, own_scores = shared.evaluations[id(data)]
        scores = [(it[1], float(it[2]), _weight(data, it[1])) for it in results if it[0] == name]
        digest = zlib.crc32(predictions.tobytes(), zlib.crc32(np.asarray(data.get_label()).tobytes()))
        mine[name] = (digest, bool(own_scores) or any(it[0] in _NO_MEANS for it in scores), scores)
    ranks = shared.session.all_gather(_CALL, mine)
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        parts = [rank[name] for rank in ranks if name in rank]
        if len({repr(part) for part in parts}) == 1:  # Every rank has the whole data set.
            continue
        values = [_pooled(scores) for scores in zip(*(part[2] for part in parts), strict=True)]
        data = sets.get(name, booster.train_set) if name in mine else None
        if parts[0][1]:
            _score_all_rows(shared, booster, name, data, [score[0] for score in parts[0][2]], values)
        places = (index for index, result in enumerate(results) if result[0] == name)
        for index, value in zip(places, values, strict=False):
            fields = (*(result := results[index])[:2], value, *result[3:])
            results[index] = type(result)(*fields) if hasattr(result, "_fields") else fields


def _weight(data: Any, metric: str) -> float:
    weights = None if metric == "cross_entropy_lambda" else data.get_weight()
    if not metric.startswith(("ndcg@", "map@")) or (sizes := data.get_group()) is None:
        return float(data.num_data() if weights is None else weights.sum(dtype=float))
    if weights is None:
        return len(sizes)
    return float((np.add.reduceat(weights, np.cumsum(sizes) - sizes) / sizes).sum())


def _pooled(scores: tuple[tuple[str, float, float], ...]) -> float:
    """Exact for a metric that is a mean or a sum over rows or queries."""
    metric = scores[0][0]
    if metric == "gamma_deviance":
        return sum(value for _, value, _ in scores)
    power = 2 if metric == "rmse" else 1
    mean = sum(value**power * weight for _, value, weight in scores) / sum(it[2] for it in scores)
    return float(mean ** (1 / power))


def _score_all_rows(
    shared: _Shared, booster: Any, name: str, data: Any, metrics: list[str], values: list[float]
) -> None:
    """Overwrites those of `values` that can't be pooled. A rank that lacks the data set only takes part."""

    def gathered(mine: Any) -> Any:
        parts = [it for it in shared.session.all_gather(_CALL, mine) if it is not None]
        return np.concatenate(parts) if parts else None

    if name not in shared.fields:
        own = {field: getattr(data, f"get_{field}", lambda: None)() for field in _FIELDS}
        if data is not None and own["weight"] is None:  # LightGBM drops weights that are all 1.
            own["weight"] = np.ones(data.num_data(), np.float32)
        fields = shared.fields[name] = {field: gathered(it) for field, it in own.items()}
        fields["weight"] = None if (fields["weight"] == 1).all() else fields["weight"]
    evaluation, fields = shared.evaluations.get(id(data)), shared.fields[name]
    predictions = gathered(evaluation and evaluation.predictions)
    if evaluation is None:
        return
    first_own = len(metrics) - evaluation.own_scores
    if built_in := [it for it in metrics[:first_own] if it in _NO_MEANS]:
        with ThreadPoolExecutor(1) as thread:  # LightGBM's network belongs to a thread, and this has none.
            for metric, value in thread.submit(_built_in, booster, built_in, predictions, fields).result():
                values[metrics.index(metric)] = value
    try:
        with _showing(data, fields):
            values[first_own:] = [it[1] for it in _own_scores(evaluation.functions, predictions, data)]
    except Exception as error:
        raise ValueError(
            f"Your own LightGBM metric raised {error!r} on all workers' rows of {name}. A mean "
            "of each worker's value could be wrong, so let it read only the predictions and the data set's "
            "labels, weights and groups, and no array of one worker's own."
        ) from error


def _built_in(booster: Any, metrics: list[str], predictions: Any, fields: dict[str, Any]) -> list[Any]:
    """LightGBM's own answer, from a model without trees that starts from the predictions."""
    import lightgbm

    if predictions.ndim > 1:  # AUC-mu compares raw scores.
        objective = booster.dump_model(num_iteration=1).get("objective", "")
        if objective.startswith("multiclass"):
            shares = predictions.clip(1e-300, 1 - 1e-16)
            predictions = np.log(shares / (1 - shares) if objective.startswith("multiclassova") else shares)
    passed_on = ("num_threads", "num_thread", "nthread", "nthreads", "n_jobs", "auc_mu_weights")
    params = {key: value for key, value in booster.params.items() if key in passed_on}
    params |= {"objective": "none", "metric": metrics, "num_machines": 1, "verbose": -1}
    params["num_class"] = predictions.shape[1] if predictions.ndim > 1 else 1
    rows = np.zeros((len(predictions), 1), np.float32)
    data = lightgbm.Dataset(rows, fields["label"], weight=fields["weight"], init_score=predictions)
    return [result[1:3] for result in lightgbm.Booster(params, data).eval_train()]


@contextlib.contextmanager
def _showing(data: Any, fields: dict[str, Any]) -> Iterator[None]:
    """Makes a data set show all ranks' fields. A metric may know it by its identity or by an attribute."""
    before, sizes = dict(vars(data)), fields["group"]
    stored = fields | {"group": None if sizes is None else np.cumsum([0, *sizes])}
    get_field = data.get_field
    vars(data).update(
        fields,
        get_field=lambda name: stored[name] if name in stored else get_field(name),
        num_data=lambda: len(fields["label"]),
    )
    try:
        yield
    finally:
        vars(data).clear()
        vars(data).update(before)

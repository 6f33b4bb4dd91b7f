"""A sweep that trains earlier results further."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from trialhead._checkpoints import Checkpoint
from trialhead._history.parents import Origin, origin_of
from trialhead._model.checks import near_match
from trialhead._model.units import listing
from trialhead._model.values import flatten, opaque_leaves
from trialhead._result import Result
from trialhead.tune.search._space import Path, copy_containers, is_section, key_of, leaves

__all__ = ["continue_from"]


class Continuation:
    """What `continue_from` returns. It is no dict, since a copy of a dict would lose the parents."""

    def __init__(self, origins: list[Origin], configs: list[dict[str, Any]]) -> None:
        self.origins, self.space = origins, {"grid_search": configs}

    def __repr__(self) -> str:
        return f"continue_from({listing([origin.job.id for origin in self.origins])})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("continue_from(...) must be the whole param_space. Give it other keys as arguments.")


def continue_from(results: Any, /, **changes: Any) -> Continuation:
    """A `param_space` with one trial for each result, which goes on from that result's latest checkpoint.

    The new run keeps its own copy of each checkpoint and of the curve up to it, so the earlier run may be
    cleaned or deleted once `fit` has begun.

    Args:
        results: A `Result` or several, of Tune or Train, ours or Ray's. A trial's folder stands for its own.
        changes: New values for each config. A dict is merged into the dict that it replaces, and a nested
            key may be written as "optimizer/lr". A `grid_search` gives each result several trials.

    Raises:
        ValueError: If a result has no checkpoint, or lacks a secret or an object that `changes` must give.

    Example:
        >>> import tempfile
        >>> def objective(config):
        ...     saved = tune.get_checkpoint()
        ...     for epoch in range(saved.get_metadata()["epoch"] if saved else 0, config["epochs"]):
        ...         with tempfile.TemporaryDirectory() as folder:
        ...             checkpoint = tune.Checkpoint.from_directory(folder)
        ...             checkpoint.set_metadata({"epoch": epoch + 1})
        ...             tune.report({"epoch": epoch}, checkpoint=checkpoint)
        >>> first = tune.Tuner(objective, param_space={"epochs": 2}).fit()
        >>> longer = tune.Tuner(objective, param_space=tune.continue_from(first, epochs=3)).fit()
        >>> list(longer[0].metrics_dataframe["epoch"])
        [0, 1, 2]
    """
    is_one = isinstance(results, str | os.PathLike) or not isinstance(results, Iterable)
    origins, configs = [], []
    for given in [results] if is_one else results:
        result = _with_its_run(given)
        origins.append(origin_of(result._run, result._job))
        configs.append(copy_containers(dict(getattr(given, "config", result.config) or {})))
    if not origins:
        raise ValueError("continue_from was given no result. Give it one at least, as in results.top(3).")
    known = {key_of(path[:end]) for it in configs for path, _ in leaves(it) for end in range(len(path) + 1)}
    for path, value in leaves(changes):
        _check_key(key_of(path), known)
        for config in configs:
            _put(config, path, copy_containers(value))
    for origin, config in zip(origins, configs, strict=True):
        if lacking := [str(key) for key, it in flatten(config).items() if any(opaque_leaves(it))]:
            raise ValueError(
                f"The config of {origin} has only a stand-in for {listing(lacking)}. Secrets are never "
                "stored, and objects load only with trust=True. Give the value again: "
                f"tune.continue_from(results, **{{{lacking[0]!r}: ...}})."
            )
    return Continuation(origins, configs)


def _with_its_run(given: Any) -> Result:
    if isinstance(given, str | os.PathLike) and not isinstance(given, Checkpoint):
        return Result.from_path(given)
    if isinstance(given, Result) and "_run" in vars(given):
        return given
    if hasattr(given, "best_checkpoints"):  # One that was pickled, or Ray's own.
        return Result.from_path(given.path, given.filesystem)
    raise TypeError(
        f"continue_from was given a {type(given).__name__}. Give it results, as in results.top(3), or "
        "trials' folders."
    )


def _check_key(key: str, known: set[str]) -> None:
    if key in known:
        return
    nested = (it for it in sorted(known) if it.endswith(f"/{key}") or it == key.replace(".", "/"))
    if near := next(nested, None) or near_match(key, known, cutoff=0.75):
        raise ValueError(
            f"continue_from changes {key!r}, which none of these configs has. Did you mean {near!r}? To add "
            "the key all the same, first set it in each result.config."
        )
    warnings.warn(
        f"continue_from adds {key!r}, which none of these configs had. They have "
        f"{listing(sorted(filter(None, known)), 10) or 'no key'}.",
        UserWarning,
        stacklevel=3,
    )


def _put(config: dict[Any, Any], path: Path, value: Any) -> None:
    name, *rest = path
    if name not in config and isinstance(name, str) and "/" in name:
        name, inner = name.split("/", 1)
        rest = [inner, *rest]
    if not rest:
        config[name] = value
        return
    section = config.get(name)
    config[name] = dict(section) if isinstance(section, Mapping) and is_section(dict(section)) else {}
    _put(config[name], tuple(rest), value)

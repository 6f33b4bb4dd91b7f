"""A sweep's several objectives, checked against its searcher."""

from __future__ import annotations

from typing import Any

from trialhead._model.specs import Objective
from trialhead.tune.config import TuneConfig
from trialhead.tune.search import Searcher


def agreed_objectives(tune: TuneConfig, searchers: list[Searcher]) -> tuple[Objective, ...]:
    """They may be given in `TuneConfig`, or to a searcher that takes lists. Its wrappers come first."""
    searcher = searchers[0]
    giver: Any = tune if isinstance(tune.metric, list) else searcher
    if giver is tune:
        for each in searchers:
            if not each._takes_several_objectives:
                raise ValueError(
                    f"{type(each).__name__} goes by one metric, and TuneConfig has {tune.metric!r}. For "
                    'several, use search_alg="auto", OptunaSearch, or the default random search.'
                )
        for what in ("metric", "mode"):
            if (own := getattr(searcher, what)) not in (None, getattr(tune, what)):
                raise ValueError(
                    f"TuneConfig has {what}={getattr(tune, what)!r}, but {type(searchers[-1]).__name__} has "
                    f"{what}={own!r}. Give {what} once, in TuneConfig, and it reaches all of them."
                )
    if not isinstance(giver.mode, list):
        return ()
    pairs = zip(giver.metric, giver.mode, strict=True)
    objectives = tuple(Objective(metric, mode) for metric, mode in pairs if mode != "obs")
    return objectives if len(objectives) > 1 else ()

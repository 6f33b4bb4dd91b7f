"""What the search chose against what came of it."""

from __future__ import annotations

from itertools import islice
from typing import Any

from trialhead._core.score import score
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query, finite, identity, notable_jobs
from trialhead._dashboard.panels.importance import importance
from trialhead._diagnose.trials import search_facts, thinned
from trialhead._model.specs import Objective
from trialhead._model.values import Values
from trialhead._present.tables import chosen_values
from trialhead._present.text import format_value, one_line

MAX_LINES = 500
MAX_FITTED = 2000
MAX_PARAMETERS = 40
LOG_ABOVE = 100  # Positive values that span this factor get a log axis.


class _Axis:
    """Turns one parameter's values into numbers. Anything but numbers is counted off."""

    def __init__(self, key: Any, configs: list[Values], is_log: bool | None) -> None:
        self.key = key
        values = [config[key] for config in configs if key in config]
        numbers = [finite(it) for it in values if not isinstance(it, bool)]
        plain = [it for it in numbers if it is not None]
        self._codes: dict[str, int] | None = None
        if len(plain) < len(values):
            self._codes = {text: code for code, text in enumerate(sorted(set(map(_text, values))))}
        is_positive = self._codes is None and min(plain) > 0
        self.is_log = is_positive and (max(plain) >= LOG_ABOVE * min(plain) if is_log is None else is_log)
        self.varies = len(self._codes or set(plain)) > 1 or len(values) < len(configs)

    def place(self, config: Values) -> float | None:
        if self.key not in config:
            return None
        return finite(config[self.key]) if self._codes is None else self._codes[_text(config[self.key])]

    def described(self, configs: list[Values]) -> dict[str, Any]:
        return {
            "name": one_line(str(self.key)),
            "log": self.is_log,
            "labels": self._codes and list(self._codes),
            "values": [self.place(config) for config in configs],
        }


def _text(value: Any) -> str:
    return format_value(value, 60)


def parameters(run: FollowedRun, query: Query) -> dict[str, Any]:
    view, metric = run.view, query.get("metric", "")
    pairs = ((job, finite(score(view, job, Objective(metric, "max")))) for job in view.all_jobs)
    scores = {job.id: value for job, value in pairs if value is not None}
    scored = [view.every_job[job] for job in scores]
    drawn = notable_jobs(run, MAX_LINES, scored)
    fitted = thinned([job for job in scored if job.ended], MAX_FITTED)
    configs = {job.id: chosen_values(view, job) for job in (*drawn, *fitted)}
    space = [it for it in search_facts(view).get("space", ()) if it.get("kind") in ("float", "int")]
    is_log = {it.get("key"): bool(it.get("log")) for it in space}
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    every = (_Axis(key, list(configs.values()), is_log.get(key)) for key in keys)
    axes = list(islice((axis for axis in every if axis.varies), MAX_PARAMETERS))
    table = [[axis.place(configs[job.id]) for axis in axes] for job in fitted]
    return {
        "trials": [{**identity(job), "value": scores[job.id]} for job in drawn],
        "total": len(scored),
        "axes": [axis.described([configs[job.id] for job in drawn]) for axis in axes],
        "importance": importance(table, [scores[job.id] for job in fitted]),
        "configs_changed": view.state.has_clones,
    }

"""What a confirmation found, as rows and as lines of a summary."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from trialhead._core.score import TRIAL_INDEX
from trialhead._diagnose.rules.confirmation import findings_on, interval_of, search_score
from trialhead._history.frames import flat, frame_of
from trialhead._history.history import History
from trialhead._model.specs import ConfirmedLeader
from trialhead._model.units import count_of
from trialhead._model.values import Values, are_same, flatten
from trialhead._present.tables import label_of
from trialhead._present.text import one_line

if TYPE_CHECKING:
    from pandas import DataFrame


def confirmed_rows(run: History) -> list[Values]:
    """One for each leader, best first. Empty until there is a verdict."""
    confirmation = run.state.confirmation
    return [
        {
            **_config_of(run, it),
            **{key: getattr(it, key) for key in ("mean", "low", "high", "n", "failed", "tied")},
            "search": search_score(run, it),
            "trial": it.trial,
            "result": it.result,
        }
        for it in (confirmation and confirmation.verdict) or ()
    ]


def _config_of(run: History, leader: ConfirmedLeader) -> Values:
    """Without the seeds, in which its runs differ."""
    own, rerun = run.every_job[leader.trial].config, run.every_job[f"{leader.trial}_s1"].config
    stored, again = (flatten({"config": it}, run.spec.delimiter) for it in (own, rerun))
    seeds = {key for key in stored if key.endswith(TRIAL_INDEX) or not are_same(stored[key], again.get(key))}
    return (
        {key: value for key, value in flat(run, {"config": own}).items() if key not in seeds} if own else {}
    )


def confirmed_frame(run: History) -> DataFrame:
    if not (rows := confirmed_rows(run)):
        why = next((it.summary for it in findings_on(run)), None)
        how = "It takes TuneConfig(confirm=tune.Confirm()), and begins when the search is over."
        raise RuntimeError(f"This run has confirmed nothing. {why or how}")
    return frame_of(
        {**row, **{it: math.nan for it in ("mean", "low", "high") if row[it] is None}} for row in rows
    )


def basis_of(run: History) -> str:
    """What follows the winner's mean, as in "the mean of 5 fresh seeds (...), nearest in trial a1_s2"."""
    winner = run.state.confirmation and run.state.confirmation.winner
    assert winner and winner.result
    interval = "" if winner.low is None else f" ({interval_of(winner)})"
    nearest = label_of(run.every_job[winner.result])
    return f"the mean of {count_of(winner.n, 'fresh seed')}{interval}, nearest in trial {nearest}"


def remarks_on(run: History) -> list[str]:
    return [one_line(it.summary, 400) for it in findings_on(run)]

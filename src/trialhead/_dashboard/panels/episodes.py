"""An RL trainer's episodes: the samples that it reports at each step, and all that it has saved."""

from __future__ import annotations

from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.metrics import episodes_in
from trialhead._dashboard.panels.common import NotFoundError, Query, cells, ends_kept, job_in, number_in
from trialhead._history.episodes import read_episodes, stored_steps
from trialhead._present.literals import cell
from trialhead._present.plots.common import finite
from trialhead._present.text import printable

MAX_STEPS = 200
MAX_EPISODES = 6
MAX_CHARACTERS = 20_000  # Of one text.
MAX_SAVED, MAX_COLUMNS = 4096, 60
CHARACTERS_IN_ALL = 4_000_000
_TEXTS = ("prompt", "completion", "failure", "row")
_LEFT_OUT = ("step", "split", "extra")


def episodes(run: FollowedRun, query: Query) -> dict[str, Any]:
    reports = [row.report for row in run.view.rows(job_in(run, query)) if episodes_in(row.report.metrics)]
    return {
        "saved": stored_steps(run.view) if run.state.kind == "train" else [],
        "steps": [
            {
                "step": step if type(step := report.metrics.get("step")) is int else report.iteration,
                "reward": finite(report.metrics.get("reward")),
                "episodes": [
                    {
                        "prompt": _text(it["prompt"], MAX_CHARACTERS // 10),
                        "completion": _text(it["completion"], MAX_CHARACTERS // 10),
                        "reward": cell(it.get("reward")),
                    }
                    for it in episodes_in(report.metrics)[:MAX_EPISODES]
                ],
            }
            for report in ends_kept(reports, MAX_STEPS)
        ],
    }


def saved_episodes(run: FollowedRun, query: Query) -> dict[str, Any]:
    """Those of one `step` and `split`."""
    try:
        table = read_episodes(run.view, [int(number_in(query, "step", 0))], query.get("split", "train"))
    except ValueError as error:
        raise NotFoundError(f"The episodes of this step can't be read: {error}") from error
    saved = table.slice(0, MAX_SAVED).to_pylist()
    width = min(MAX_CHARACTERS, CHARACTERS_IN_ALL // (2 * len(saved) or 1))
    return {
        "total": table.num_rows,
        "is_cut": any(len(it[key] or "") > width for it in saved for key in _TEXTS),
        "rows": [
            {
                "id": f"e{number}",
                **{key: _text(it[key] or "", width) for key in _TEXTS},
                "metrics": cells(
                    {
                        key: value
                        for key, value in it.items()
                        if key not in (*_TEXTS, *_LEFT_OUT) and value is not None
                    },
                    MAX_COLUMNS,
                ),
            }
            for number, it in enumerate(saved)
        ],
    }


def _text(value: Any, width: int) -> str:
    """The end of a long one is kept too, since the answer is there."""
    text = str(value)
    if (left_out := len(text) - width) > 0:
        text = f"{text[: width // 2]}\n[{left_out:,} characters left out]\n{text[-(width // 2) :]}"
    return printable(text)

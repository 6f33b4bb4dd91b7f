"""Runs side by side, as `trialhead compare` has them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import NotFoundError
from trialhead._present import comparison
from trialhead._present.literals import cell
from trialhead._present.plots.progress import against_compute
from trialhead._present.text import one_line, shortened

MAX_DIFFERENCES, MAX_TEXT = 300, 2000


def compare(runs: Sequence[FollowedRun]) -> dict[str, Any]:
    try:
        compared = comparison.compare([(run.view, time.time()) for run in runs], None, None)
    except ValueError as error:
        raise NotFoundError(str(error)) from error
    is_ranked = compared.equal_compute is not None
    return {
        "runs": [
            {
                **{key: row[key] for key in ("state", "trials", "failed", "metric")},
                **{
                    key: None if row[key] is None else cell(row[key])
                    for key in ("best", "best_at_equal_compute")
                },
                "low": row["best_low"],
                "high": row["best_high"],
                "name": one_line(row["name"]),
                "spent": row[compared.unit],
            }
            for row in compared.runs
        ],
        "unit": comparison.UNITS[compared.unit],
        "equal_compute": compared.equal_compute,
        "plot": against_compute(compared) if is_ranked else {"absent": "The runs rank by different metrics."},
        "differences": [
            (it.section, one_line(it.key), [text and shortened(text, MAX_TEXT) for text in it.values])
            for it in compared.differences[:MAX_DIFFERENCES]
        ],
        "notes": [one_line(note) for note in compared.notes] if is_ranked else [],
        "total": len(compared.differences),
    }

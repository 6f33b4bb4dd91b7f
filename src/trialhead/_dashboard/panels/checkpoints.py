"""The checkpoint ledger, checked against storage."""

from __future__ import annotations

from collections import Counter
from typing import Any

from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels.common import Query
from trialhead._history.ledger import LedgerEntry, check_checkpoints
from trialhead._model.values import lookup
from trialhead._present.literals import cell
from trialhead._present.plots.common import identity
from trialhead._present.rerun import shell_line
from trialhead._present.text import one_line
from trialhead._present.timeline import began_at

MAX_LISTED = 5000
_WORST_FIRST = {"missing": 0, "damaged": 0, "present": 1, "deleted": 2}


def checkpoints(run: FollowedRun, query: Query) -> dict[str, Any]:
    entries = check_checkpoints(run.view)
    score = run.state.spec.retention.score
    metric = score.metric if score else next(iter(run.metric_names()), None)
    listed = sorted(entries, key=lambda it: (_WORST_FIRST[it.state], -it.checkpoint.id))[:MAX_LISTED]
    return {
        "counts": Counter(entry.state for entry in entries),
        "stored": sum(entry.checkpoint.size for entry in entries if entry.state == "present"),
        "metric": metric,
        "total": len(entries),
        "folder": one_line(run.storage.uri),
        "verify": shell_line("trialhead", "checkpoints", run.view.address, "--verify"),
        "rows": [_row(run, entry, metric) for entry in listed],
    }


def _row(run: FollowedRun, entry: LedgerEntry, metric: str | None) -> dict[str, Any]:
    view, saved = run.view, entry.checkpoint
    value = lookup(saved.metrics(), metric, view.spec.delimiter) if metric else None
    job = view.every_job[saved.job]
    is_latest = entry.state == "present" and job.checkpoints[-1:] == [saved.id]
    return {
        "index": saved.id,
        "trial": identity(job),
        "path": one_line(saved.path),
        "state": entry.state,
        "iteration": saved.row.report.iteration if saved.row else None,
        "value": None if value is None else cell(value),
        "size": saved.size,
        "saved_s": (saved.committed_at or saved.begun_at) - began_at(view),
        "reason": one_line(entry.reason or "The latest." * is_latest),
    }

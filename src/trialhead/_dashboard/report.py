"""The page as one file: the answers that a reader is likely to want are asked for beforehand."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, permutations
from typing import Any

from trialhead._dashboard import page
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import PANELS, NotFoundError
from trialhead._dashboard.panels.common import notable_jobs
from trialhead._history.episodes import stored_steps
from trialhead._history.logs import ranks_of
from trialhead._model.specs import LAST_OUTPUT
from trialhead._present.text import one_line

MAX_TRIALS = 100
MAX_CURVES = 40
MAX_RANKED_METRICS = 3
MAX_RANKS = 32
MAX_COMPARED_METRICS = 6
LOG_BYTES = 32_000


def report_html(run: FollowedRun, logs: bool = True) -> str:
    answers: list[tuple[str, dict[str, str], Any]] = []
    run.metrics.read_some(rows=math.inf)
    findings = PANELS["findings"](run, {})
    answers.append(("findings", {}, findings))
    for panel, query in _questions(run, findings["findings"], logs):
        limit = {"bytes": str(LOG_BYTES)} if panel == "log" else {}
        with suppress(NotFoundError):  # Such as a log that is a link to another file.
            answers.append((panel, query, PANELS[panel](run, query | limit)))
    if not logs:
        answers = _without_output(answers)
    title = f"{one_line(run.view.name)} · trialhead"
    return page.standalone_page(title, {"written_at": time.time(), "logs": logs, "answers": answers})


def _without_output(answer: Any) -> Any:
    """The account of a crash ends with what the worker printed last."""
    if isinstance(answer, dict):
        return {key: _without_output(item) for key, item in answer.items()}
    if isinstance(answer, (list, tuple)):
        return [_without_output(item) for item in answer]
    return answer.partition(LAST_OUTPUT)[0] if isinstance(answer, str) else answer


def _questions(
    run: FollowedRun, findings: list[dict[str, Any]], logs: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    for panel in ("head", "overview", "trials", "memory", "gpus", "resources", "timeline", "checkpoints"):
        yield panel, {}
    yield from (("findings", {"key": it["key"]}) for it in findings if it["trials"])
    metrics = run.metric_names()
    for across, up in permutations(run.objectives[:MAX_RANKED_METRICS], 2):
        yield "front", {"across": across.metric, "up": up.metric}
    for split, step in dict(stored_steps(run.view) if run.state.kind == "train" else ()).items():
        yield "saved_episodes", {"split": split, "step": str(step)}
    yield from (("curves", {"metric": metric}) for metric in metrics[:MAX_CURVES])
    if run.state.kind == "tune":
        yield from (("parameters", {"metric": metric}) for metric in metrics[:MAX_RANKED_METRICS] or [""])
    named = [run.view.every_job[trial["id"]] for it in findings for trial in it["trials"]]
    chosen = (
        *notable_jobs(run, MAX_TRIALS),
        *named,
        run.board.failed_but_better(),
        *run.board.top(MAX_TRIALS // 2),
    )
    for job in {job.id: job for job in chosen if job}.values():
        yield "trial", {"trial": job.id}
        yield from (("curve", {"trial": job.id, "metric": it}) for it in metrics[:MAX_COMPARED_METRICS])
        if job.id in run.metrics.with_episodes:
            yield "episodes", {"trial": job.id}
        for rank in islice(ranks_of(job) or [0], MAX_RANKS * logs):
            yield "log", {"trial": job.id, "rank": str(rank)}

"""What the RL rules read from the rows that `RLTrainer` reports, in a run of its own or in a sweep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from trialhead._core.state import Job, Row
from trialhead._diagnose import wording as w
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import ids, thinned
from trialhead._history.history import History
from trialhead._model.values import is_number

WINDOW = 10
MIN_STEPS = 3
_NEAR_BEST = 0.8
_CLEAR_RISE = 0.1
_STANDARD_ERRORS = 3


class Curves:
    def __init__(self, run: History, job: Job) -> None:
        self.settings, self.steps = job.config, job.row_count
        self._rows = run.rows(job)
        self._latest = self._rows[-min(WINDOW, (job.row_count + 1) // 2) :]
        self.span = f"the last {len(self._latest)} steps"

    def recent(self, name: str) -> float | None:
        return _mean(self._latest, name)

    def at_first(self, name: str, steps: int = MIN_STEPS) -> float | None:
        return _mean(self._rows[:steps], name)

    def progress(self) -> float:
        """How far the reward has come, from 0 at its start to 1 at the best that any episode has earned."""
        start, now = self.at_first("reward"), _mean(self._rows[-MIN_STEPS:], "reward")
        best = max(_values(thinned(self._rows), "reward_max"), default=None)
        if start is None or now is None or best is None or best <= start:
            return 0.0
        return (now - start) / (best - start)

    def rise_since(self, step: int) -> tuple[float, float] | None:
        """The mean reward around that step and now, if it has risen by more than its noise explains."""
        width = max(MIN_STEPS, min(WINDOW, (self.steps - step) // 3))
        start = max(0, step - width // 2)
        before, now = (
            _values(rows, "reward") for rows in (self._rows[start : start + width], self._rows[-width:])
        )
        if min(len(before), len(now)) < MIN_STEPS:
            return None
        # From the changes between neighbouring steps, to which a trend adds little.
        changes = [b - a for values in (before, now) for a, b in itertools.pairwise(values)]
        noise = math.sqrt(sum(change**2 for change in changes) / len(changes) / width)
        means = sum(before) / len(before), sum(now) / len(now)
        return means if means[1] - means[0] > _STANDARD_ERRORS * noise else None

    def evaluations(self) -> list[dict[str, float]]:
        """Each row repeats the latest, and here each stands once."""
        rows = (row.report.metrics for row in (*thinned(self._rows), self._rows[-1]))
        by_step = {row["eval_step"]: row for row in rows if is_number(row.get("eval_step"))}
        return [
            {name: value for name, value in row.items() if name.startswith("eval_") and is_number(value)}
            for row in by_step.values()
        ]

    def is_learning(self) -> bool:
        return self.progress() >= _CLEAR_RISE

    def is_solved(self) -> bool:
        """Then equal rewards and low entropy are what success looks like."""
        return self.progress() >= _NEAR_BEST

    def rewards(self) -> str:
        start, now = self.at_first("reward"), self.recent("reward")
        return f"The mean reward was {w.value(start)} at first, and {w.value(now)} over {self.span}."


def over_rl_jobs(run: History, examine: Callable[[Curves], Finding | None]) -> Iterator[Finding]:
    """In a sweep, the trials that share a finding are named together, with the first one's numbers."""
    found: dict[tuple[str, str], tuple[Finding, list[Job]]] = {}
    for job in thinned(run.all_jobs):
        is_rl = job.row_count >= MIN_STEPS and "equal_reward_groups" in job.last_row.report.metrics
        if is_rl and (finding := examine(Curves(run, job))):
            found.setdefault((finding.severity, finding.topic), (finding, []))[1].append(job)
    for finding, jobs in found.values():
        if run.kind == "tune":
            where = f"Seen in {w.names(run, jobs)}. These are the numbers of {w.name(run, jobs[0])}."
            finding = replace(finding, evidence=(where, *finding.evidence))
        yield replace(finding, trials=ids(jobs))


def _values(rows: Sequence[Row], name: str) -> list[float]:
    reported = (row.report.metrics[name] for row in rows if name in row.report.metrics)
    return [value for value in reported if is_number(value)]


def _mean(rows: Sequence[Row], name: str) -> float | None:
    values = _values(rows, name)
    return sum(values) / len(values) if values else None

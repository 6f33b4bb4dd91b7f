"""Parts of a run that can't be read."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._history.history import History
from trialhead._model.units import count_of

MAX_LISTED = 4


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    if facts.unreadable:
        jobs = run.all_jobs
        more = [f"And {len(facts.unreadable) - MAX_LISTED:,} more."] * (len(facts.unreadable) > MAX_LISTED)
        yield Finding(
            "damaged-run",
            "error" if facts.written_by == "trialhead" else "warning",
            "Part of the run can't be read, so the other findings may be incomplete.",
            (
                *facts.unreadable[:MAX_LISTED],
                *more,
                f"What could be read has {count_of(len(jobs), 'trial')} and "
                f"{count_of(sum(jobs.values('row_count')), 'report')}.",
            ),
            "Put back a copy of the damaged file, if you have one.",
        )

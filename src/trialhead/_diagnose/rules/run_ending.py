"""Why a run ended sooner than planned, where no other rule says."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts, fatal_text
from trialhead._diagnose.finding import Finding
from trialhead._history.history import History

_EXPLAINED_ELSEWHERE = (
    "InfeasibleRequestError",
    "NodeStorageError",
    "PlacementTimeoutError",
    "StorageError",
    "StorageNotSharedError",
    "WorkerStartError",
)
_FIXES = {
    "searcher-finished": "For more trials, widen its space.",
    "user-stopped": "For more trials, restore it with a larger num_samples.",
    "budget": "For more trials, raise time_budget_s.",
}


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    reason = facts.stop_reason
    if facts.outcome == "failed" and reason and reason.facts.get("type") not in _EXPLAINED_ELSEWHERE:
        gist = w.first_line(reason.message, 200).partition(". ")[0]
        where = reason.facts.get("raised_at")
        yield Finding(
            "run-failed",
            "error",
            f"An error in the driver ended the run: {gist}",
            (*[fatal_text(facts)] * (gist != reason.message), *[f"It was raised at {where}."] * bool(where)),
            f"Once it is mended, go on from where the run stopped:\n{run.drivers[-1].started.resume_call}",
            facts={"type": reason.facts.get("type")},
            announced=True,
        )
    if (ending := run.state.search_ended) is not None:
        ran, planned = len(run.searched().where("attempts")), run.searches_planned
        share = f"{ran:,} of {planned:,} trials ran" if planned else f"the search ended after {ran:,} trials"
        yield Finding(
            "search-ended",
            "info",
            w.sentence(ending.message if ending.kind == "searcher-finished" else f"{share}: {ending}"),
            fix=_FIXES.get(ending.kind, ""),
            facts=ending.facts,
            announced=True,
        )

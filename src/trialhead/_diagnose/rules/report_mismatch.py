"""Ranks that wait in a report for one that is late, or will never come."""

from __future__ import annotations

from collections.abc import Iterator

from trialhead._diagnose import wording as w
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.finding import Finding
from trialhead._diagnose.trials import failed, ids, jobs_of, notes
from trialhead._history.history import History
from trialhead._model.units import listing

CODE = "report-mismatch"
_OTHER_CALLS = "the ranks waited for each other in different calls"
_EQUALLY_OFTEN = (
    "Call train.report equally often on every rank, outside any `if rank == 0`, and give every rank the same "
    "number of batches. A rank with nothing to save passes None:\n"
    "train.report(metrics, checkpoint=checkpoint if rank == 0 else None)"
)
_LOOK_AT_THE_STACK = (
    "See what the late rank is doing at that line. If it waits in a collective, the others have skipped "
    "that call."
)


def check(run: History, facts: Facts, now: float) -> Iterator[Finding]:
    if cases := failed(run, "mismatch"):
        failure = cases[-1].failure
        is_late = "late" in failure.facts
        ended = failure.facts.get("ended") or failure.facts.get("late")
        who = f"{w.plural(len(ended), 'rank', 'ranks')} {listing(list(map(str, ended)), 8)}" if ended else ""
        call = failure.facts.get("call", "report")
        what = f"{who} never came to the {call} where the others waited" if ended else _OTHER_CALLS
        yield Finding(
            CODE,
            "error" if any(case.is_final for case in cases) else "warning",
            w.sentence(what),
            (failure.message, *([failure.hint] if is_late else [])),
            _LOOK_AT_THE_STACK if is_late else _EQUALLY_OFTEN,
            ids(jobs_of(run, cases)),
            {key: item for key, item in failure.facts.items() if key != "stacks"},
            announced=True,
        )
    elif late := notes(run, "late-rank"):
        note = late[-1]
        job = run.every_job[note.job or ""]
        came = job.last is not None and job.last.report.t > note.t
        summary, _, stacks = note.reason.message.partition("\n")
        yield Finding(
            CODE,
            "info" if came else "warning",
            summary,
            (stacks, "It did arrive later." if came else "It had not arrived when last heard from."),
            "" if came else _LOOK_AT_THE_STACK,
            (job.id,),
            {"late": note.reason.facts.get("late"), "waited_s": note.reason.facts.get("waited_s")},
            announced=True,
        )

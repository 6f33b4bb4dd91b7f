"""`trialhead logs`: what workers printed, and how they failed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from trialhead._cli.common import RunArgument, complain, find_job, read_run

if TYPE_CHECKING:
    from trialhead._core.state import Job
    from trialhead._history import History


def logs(
    run: RunArgument,
    trial: Annotated[
        str | None, typer.Argument(metavar="TRIAL", help="An id, a name, or a number from 0. Default: all.")
    ] = None,
    tail: Annotated[int | None, typer.Option(min=0, help="Only this many last lines of each worker.")] = None,
) -> None:
    """Show what trials or workers printed, and their tracebacks."""
    view = read_run(run)
    jobs = view.jobs() if trial is None else [find_job(view, trial)]
    shown = False
    for job in jobs:
        for heading, text in _sections(view, job, tail):
            print("\n" * shown + f"==> {heading} <==\n{text}")
            shown = True
    if not shown:
        complain("Nothing was printed, and nothing failed.")


def _sections(run: History, job: Job, tail: int | None) -> Iterator[tuple[str, str]]:
    from trialhead._history.logs import ranks_of, read_log
    from trialhead._present.tables import label_of
    from trialhead._present.text import output_line, printable

    def who(rank: int) -> str:
        return f"rank {rank}" if run.state.kind == "train" else f"trial {label_of(job)}"

    for rank in ranks_of(job) if tail != 0 else ():
        if output := read_log(run, job, rank):
            lines = deque(output.decode(errors="replace").removesuffix("\n").split("\n"), maxlen=tail)
            yield who(rank), "\n".join(map(output_line, lines))
    for attempt in job.attempts:
        for failure in filter(None, (attempt.failure, *attempt.later_failures)):
            yield f"{who(failure.rank)}, attempt {attempt.number} failed", printable(failure.full_text())

"""`trialhead timeline`: the run as a trace for Perfetto or Chrome."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from trialhead._cli.common import RunArgument, complain, read_run, write_output


def timeline(
    run: RunArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="Where to write the trace.")],
) -> None:
    """Write a trace of waiting, start-up, user code, barriers and uploads, by slot and rank."""
    import json

    from trialhead._model.units import count_of
    from trialhead._present.text import one_line
    from trialhead._present.timeline import lanes_of, trace_events

    view = read_run(run, tolerant=True)
    for problem in view.unreadable:
        complain(f"The trace ends where the journal is damaged. {problem}")
    lanes = lanes_of(view, view.clock(time.time()))
    trace = {"traceEvents": list(trace_events(view, lanes)), "displayTimeUnit": "ms"}
    write_output(output, json.dumps(trace, separators=(",", ":")).encode())
    spans = count_of(sum(len(lane.spans) for lane in lanes), "span")
    print(
        f"Wrote {spans} in {count_of(len(lanes), 'lane')} to {one_line(output)}. "
        "Open it in Perfetto (ui.perfetto.dev) or chrome://tracing."
    )

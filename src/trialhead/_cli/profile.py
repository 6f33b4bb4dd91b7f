"""`trialhead profile`: where a live trial spends its time, or where each rank is stuck."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trialhead._cli.common import BadInputError, JsonOption, RunArgument, find_job, print_json, read_run

if TYPE_CHECKING:
    from trialhead._cli.stacks import Frame, Sampled, Stack
    from trialhead._core.state import Job
    from trialhead._history import History
    from trialhead._model.events import WorkerReady

MAX_LINES = 8
MAX_FRAMES = 20
STILL_SHARE = 0.98
MAX_NAMED = 5


def profile(
    run: RunArgument,
    trial: Annotated[
        str | None,
        typer.Argument(
            metavar="TRIAL", help="An id, a name, or a number from 0. Default: the one that runs."
        ),
    ] = None,
    duration: Annotated[int, typer.Option(min=1, help="How many seconds to sample for.")] = 3,
    json: JsonOption = False,
) -> None:
    """Show where a live trial spends its time, or where each rank is stuck."""
    from trialhead._cli.stacks import sample
    from trialhead._present.tables import label_of
    from trialhead._present.text import one_line

    view = read_run(run)
    job = _live_job(view, trial)
    workers = _workers_of(job)
    sampled = sample(view, workers, duration)
    is_gang = view.state.kind == "train" or len(workers) > 1
    if all(it.problem for it in sampled):
        who = f"rank {workers[0].rank}" if is_gang else f"trial {label_of(job)}"
        raise BadInputError(f"Could not profile {who}. {sampled[0].problem}")
    if json:
        print_json({"trial": job.id, "seconds": duration, "ranks": list(map(_as_data, sampled))})
        return
    alike: dict[object, list[Sampled]] = {}
    for it in sampled:
        alike.setdefault(it.problem or _still_at(it) or it.worker.rank, []).append(it)
    blocks = []
    for group in alike.values():
        ranks = "rank" + "s" * (len(group) > 1) + " " + ", ".join(str(it.worker.rank) for it in group)
        blocks.append(list(_describe(ranks if is_gang else f"trial {label_of(job)}", group[0], duration)))
    blocks += [
        [f"It drives a run of its own. For those ranks: trialhead profile {it}"] for it in job.linked_runs
    ]
    print("\n\n".join("\n".join(map(one_line, block)) for block in blocks))


def _live_job(run: History, trial: str | None) -> Job:
    from trialhead._present.tables import label_of, state_word

    job = None if trial is None else find_job(run, trial)
    afterwards = "`trialhead timeline` shows where the time went."
    if run.outcome != "running":
        raise BadInputError(f"The run is {run.outcome}, and only a live one can be profiled. {afterwards}")
    live = list(run.state.live.values())
    running = ", ".join(it.id for it in live[:MAX_NAMED]) + ", ..." * (len(live) > MAX_NAMED)
    if job is None and run.state.kind == "train":
        job = next(iter(run.all_jobs), None)
    if job is None:
        if len(live) == 1:
            return live[0]
        raise BadInputError(f"Name a trial. Running now: {running or 'none'}.")
    if job.live is None:
        hint = afterwards if job.ended else "`trialhead why` says what it waits for."
        raise BadInputError(
            f"Trial {label_of(job)} is {state_word(job)}, so it has no process. {hint} "
            f"Running now: {running or 'none'}."
        )
    return job


def _workers_of(job: Job) -> list[WorkerReady]:
    workers = job.attempts[-1].workers
    if not workers:
        raise BadInputError("Its workers are still starting. `trialhead why` says how far they are.")
    return [workers[rank] for rank in sorted(workers)]


def _trimmed(stack: Stack) -> Stack:
    """Without the frames that led up to the user's code, and without the insides of our own calls."""
    stack = stack[next((place for place, frame in enumerate(stack) if frame.is_ours), 0) :]
    ours = [place for place, frame in enumerate(stack) if frame.is_ours]
    first = next((place for place, frame in enumerate(stack) if frame.is_users), None)
    if first is None:  # The code may be installed as a package.
        first = next((it + 1 for it in ours if it + 1 < len(stack) and not stack[it + 1].is_ours), 0)
        return stack[first:]
    last = max(place for place, frame in enumerate(stack) if frame.is_users)
    return stack[first : next((it + 1 for it in ours if it > last), len(stack))]


def _stacks(sampled: Sampled) -> Counter[Stack]:
    trimmed: Counter[Stack] = Counter()
    for stack, count in sampled.stacks.items():
        trimmed[_trimmed(stack)] += count
    return trimmed


def _still_at(sampled: Sampled) -> Stack | None:
    ((stack, count),) = _stacks(sampled).most_common(1)
    return stack if count >= STILL_SHARE * sampled.stacks.total() else None


def _hot_lines(sampled: Sampled) -> list[tuple[Frame, float, Frame | None]]:
    """The user's innermost lines, their share of the samples, and the library function mostly called."""
    callees: dict[Frame, Counter[Frame | None]] = {}
    for stack, count in _stacks(sampled).items():
        place = max((it for it, frame in enumerate(stack) if frame.is_users), default=len(stack) - 1)
        callee = stack[place + 1]._replace(line=0) if place + 1 < len(stack) else None
        callees.setdefault(stack[place], Counter())[callee] += count
    total = sampled.stacks.total()
    lines = [(frame, it.total() / total, it.most_common(1)[0][0]) for frame, it in callees.items()]
    return sorted(lines, key=lambda line: -line[1])


def _describe(who: str, sampled: Sampled, seconds: int) -> Iterator[str]:
    if sampled.problem:
        yield f"{who}: not sampled. {sampled.problem}"
    elif stack := _still_at(sampled):
        in_call = f", waiting in trialhead's {stack[-1].function}()" * stack[-1].is_ours
        yield f"{who}: in one place for all {seconds} s{in_call}"
        yield from [f"  ... {len(stack) - MAX_FRAMES} outer frames"] * (len(stack) > MAX_FRAMES)
        for frame in stack[-MAX_FRAMES : -1 if stack[-1].is_ours and len(stack) > 1 else None]:
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            yield from [f"    {source}"] if (source := _source(frame)) else []
    else:
        yield f"{who}: {sampled.stacks.total():,} samples in {seconds} s (pid {sampled.worker.pid})"
        lines = _hot_lines(sampled)[:MAX_LINES]
        places = [f"{os.path.basename(it.file)}:{it.line} in {it.function}" for it, _, _ in lines]
        for place, (frame, share, callee) in zip(places, lines, strict=True):
            doing = _source(frame) or (f"calls {callee.function}" if callee else "")
            yield f"  {share:4.0%}  {place:<{max(map(len, places))}}  {doing}".rstrip()


def _source(frame: Frame) -> str:
    import linecache

    return linecache.getline(frame.file, frame.line).strip()[:100] if os.path.isfile(frame.file) else ""


def _as_data(sampled: Sampled) -> dict[str, Any]:
    worker = sampled.worker
    return {
        "rank": worker.rank,
        "host": worker.host,
        "pid": worker.pid,
        "problem": sampled.problem,
        "samples": sampled.stacks.total(),
        "lines": [{**frame._asdict(), "share": share} for frame, share, _ in _hot_lines(sampled)],
        "stacks": [
            {"samples": count, "frames": [frame._asdict() for frame in stack]}
            for stack, count in _stacks(sampled).most_common()
        ],
    }

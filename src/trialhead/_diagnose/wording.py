"""Numbers, values and lists as a finding's sentences give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trialhead._core.state import Job, RunState
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.trials import chosen
from trialhead._model.units import count_of, format_number

MAX_NAMED = 3


def value(item: Any, width: int = 40) -> str:
    return format_number(item) if isinstance(item, float) else clip(repr(item), width)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def first_line(text: str, width: int = 200) -> str:
    return clip(text.strip().partition("\n")[0], width)


def sentence(clause: str) -> str:
    return capital(clause) + "." * (not clause.endswith((".", "?", "!")))


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole > 0 else "0%"


def listing(items: Sequence[str], limit: int = MAX_NAMED, total: int | None = None) -> str:
    """As in "a, b and 4 more". `total` is for when `items` are only the first few."""
    total = len(items) if total is None else total
    shown = [*items[:limit], f"{total - limit:,} more"] if total > limit else list(items)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def label(job: Job) -> str:
    return job.id if job.name.endswith(job.id) else clip(job.name, 40)


def name(state: RunState, job: Job) -> str:
    if state.kind == "train":
        return "training" if job.index == 0 else f"the job {label(job)}"  # Such as a validation.
    return f"trial {label(job)}"


def name_and_config(state: RunState, job: Job) -> str:
    pairs = [f"{clip(str(key), 40)}={value(item)}" for key, item in chosen(state, job).items()]
    shown = ", ".join(pairs[:4] + ["..."] * (len(pairs) > 4))
    return name(state, job) + (f" ({shown})" if shown and state.kind == "tune" else "")


def names(state: RunState, jobs: Sequence[Job]) -> str:
    if len(jobs) == 1 or state.kind == "train":
        return name(state, jobs[0])
    return "trials " + listing([label(job) for job in jobs[:MAX_NAMED]], total=len(jobs))


def share_of_trials(part: int, whole: int) -> str:
    if part == whole:
        return {1: "the only trial", 2: "both trials"}.get(whole, f"all {whole:,} trials")
    return f"{part:,} of {count_of(whole, 'trial')}"


def who(state: RunState, jobs: Sequence[Job]) -> str:
    """One trial by name, and several by their share of those that have started."""
    if len(jobs) == 1 or state.kind == "train":
        return name(state, jobs[0])
    return share_of_trials(len(jobs), sum(bool(job.attempts) for job in state.jobs.values()) or len(jobs))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def times(number: int) -> str:
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")


def plural(number: int, one: str, several: str) -> str:
    return one if number == 1 else several


def command(verb: str, uri: str, *more: str) -> str:
    import shlex

    return shlex.join(["trialhead", verb, uri, *more])


def other_checkpoints(count: int, facts: Facts) -> str:
    if facts.written_by != "trialhead":
        return f"And {count:,} more."
    return f"To list the other {count:,}:\n{command('checkpoints', facts.uri)}"

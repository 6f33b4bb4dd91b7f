"""Numbers, values and lists as a finding's sentences give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trialhead._core.state import Job
from trialhead._diagnose.facts import Facts
from trialhead._diagnose.trials import chosen, count_started
from trialhead._history.history import History
from trialhead._model.resources import Resources
from trialhead._model.units import count_of, format_number, listing
from trialhead._model.values import flatten

MAX_NAMED = 3


def value(item: Any, width: int = 40) -> str:
    if not isinstance(item, float):
        return clip(repr(item), width)
    # One that somebody typed, such as 0.99995, is given whole.
    return typed if abs(item) < 1e4 and float(typed := f"{item:.6g}") == item else format_number(item)


def clip(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def first_line(text: str, width: int = 200) -> str:
    return clip(text.strip().partition("\n")[0], width)


def sentence(clause: str) -> str:
    return capital(clause) + "." * (not clause.endswith((".", "?", "!")))


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole > 0 else "0%"


def label(job: Job) -> str:
    name = job.id if job.name.endswith(job.id) else job.name
    return name if len(name) <= 40 else f"{name[:18]}...{name[-19:]}"


def name(run: History, job: Job) -> str:
    if run.kind == "train":
        return "training" if job.index == 0 else f"the job {label(job)}"  # Such as a validation.
    return f"trial {label(job)}"


def name_and_config(run: History, job: Job) -> str:
    config = flatten(chosen(run, job), run.spec.delimiter)
    pairs = [f"{clip(str(key), 40)}={value(item)}" for key, item in config.items()]
    shown = ", ".join(pairs[:4] + ["..."] * (len(pairs) > 4))
    return name(run, job) + (f" ({shown})" if shown and run.kind == "tune" else "")


def names(run: History, jobs: Sequence[Job]) -> str:
    if len(jobs) == 1 or run.kind == "train":
        return name(run, jobs[0])
    return "trials " + listing([label(job) for job in jobs[:MAX_NAMED]], total=len(jobs))


def share_of_trials(part: int, whole: int) -> str:
    if part == whole:
        return {1: "the only trial", 2: "both trials"}.get(whole, f"all {whole:,} trials")
    return f"{part:,} of {count_of(whole, 'trial')}"


def who(run: History, jobs: Sequence[Job]) -> str:
    """One trial by name, and several by their share of those that have started."""
    if len(jobs) == 1 or run.kind == "train":
        return name(run, jobs[0])
    return share_of_trials(len(jobs), count_started(run) or len(jobs))


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def times(number: int) -> str:
    return {1: "once", 2: "twice"}.get(number, f"{number:,} times")


def plural(number: int, one: str, several: str) -> str:
    return one if number == 1 else several


def command(verb: str, uri: str, *more: str) -> str:
    import shlex

    return shlex.join(["trialhead", verb, uri, *more])


def request_code(run: History, bundle: Resources) -> str:
    """The line that asks for so much for each trial or worker."""
    amounts = (
        f'"{name}": {int(it):_}' if it % 1 == 0 else f'"{name}": {it:g}' for name, it in bundle.items()
    )
    asked = "{" + ", ".join(amounts) + "}"
    if run.kind == "train":
        return f"ScalingConfig(..., resources_per_worker={asked})"
    return f"tune.with_resources(trainable, {asked})"


def other_checkpoints(count: int, facts: Facts) -> str:
    if facts.written_by != "trialhead":
        return f"And {count:,} more."
    return f"To list the other {count:,}:\n{command('checkpoints', facts.uri)}"

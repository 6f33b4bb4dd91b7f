"""The user's options for the jobs that we ask for. Each becomes one argument, `--name=value`."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from trialhead._engines.slurm.client import MEBIBYTE, parse_gres
from trialhead._model.resources import Resources

OPTIONS_VARIABLE, MAX_NODES_VARIABLE = "TRIALHEAD_SLURM_OPTIONS", "TRIALHEAD_SLURM_MAX_NODES"
DEFAULT_MAX_NODES = 4
Options = dict[str, str | None]

_SHORT = {
    "A": "account", "C": "constraint", "G": "gpus", "J": "job-name", "L": "licenses", "M": "clusters",
    "N": "nodes", "S": "core-spec", "b": "begin", "c": "cpus-per-task", "d": "dependency", "e": "error",
    "i": "input", "l": "label", "n": "ntasks", "o": "output", "p": "partition", "q": "qos", "t": "time",
    "u": "unbuffered", "w": "nodelist", "x": "exclude",
}  # fmt: skip
_REFUSED = {
    **dict.fromkeys(
        ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "array"),
        "Each job is one task on one node. Set max_nodes, and a node's size with --cpus-per-task and --gpus.",
    ),
    **dict.fromkeys(
        ("input", "output", "error", "label", "unbuffered", "pty", "quiet", "export", "multi-prog"),
        "trialhead uses the job's streams and environment itself. `trialhead logs` has what trials print.",
    ),
    **dict.fromkeys(
        ("jobid", "test-only", "clusters", "wrap", "requeue"), "It does not apply to these jobs. Remove it."
    ),
}
# Sites tell their users to set these, for sbatch or for srun.
_DEFAULTS = {
    **{name: name.upper() for name in ("account", "partition", "qos", "constraint", "reservation")},
    "time": "TIMELIMIT",
}


def read_options(given: str | Sequence[str] | Mapping[str, Any] | None) -> Options:
    setting = OPTIONS_VARIABLE if given is None else "slurm_options"
    options: Options = {}
    for name, variable in _DEFAULTS.items():
        if value := os.environ.get(f"SLURM_{variable}") or os.environ.get(f"SBATCH_{variable}"):
            options[name] = value
    given = os.environ.get(OPTIONS_VARIABLE, "") if given is None else given
    if isinstance(given, Mapping):
        words = [
            f"--{str(name).lstrip('-').replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in given.items()
            if value is not None and value is not False
        ]
    elif isinstance(given, str):
        try:
            words = shlex.split(given)
        except ValueError as error:
            raise ValueError(f"{setting} is {given!r}: {error}. Close its quotes.") from None
    elif isinstance(given, (list, tuple)):
        words = list(map(str, given))
    else:
        raise TypeError(f'{setting} is {given!r}. Give text such as "--partition=gpu", a list or a dict.')
    options |= _parse(words, setting)
    for name in options:
        if full := next((it for it in _REFUSED if it.startswith(name)), None):  # srun takes a start too.
            raise ValueError(f"{setting} has --{name}. {_REFUSED[full]}")
    return options


def _parse(words: Sequence[str], setting: str) -> Options:
    options: Options = {}
    open_name = None  # Its value may be the next word.
    for word in words:
        if long := re.fullmatch(r"(?s)--([a-z][a-z\d-]*)(?:=(.*))?", word):
            name, value = long[1], long[2]
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:].strip() or None
        elif open_name and not word.startswith("-"):
            name, value = open_name, word
        else:
            raise ValueError(
                f"{setting} has {word!r}, which is no option. Write each in full, as in --partition=gpu."
            )
        options[name], open_name = value, name if value is None else None
    for name in (name for name, value in options.items() if value is None and name in _SHORT.values()):
        if name not in _REFUSED:
            raise ValueError(f"{setting} has --{name} with no value. Write --{name}=VALUE.")
    return options


def arguments_of(options: Options) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]


def size_in(options: Options) -> Resources:
    """What the options fix of each job's size."""
    size = parse_gres(options.get("gres") or "") if options.get("gres") != "none" else {}
    for name in ("gpus", "gpus-per-node", "gpus-per-task"):
        if count := re.search(r"\d+$", options.get(name) or ""):
            size["GPU"] = float(count[0])
    if (cpus := options.get("cpus-per-task") or "").isdecimal():
        size["CPU"] = float(cpus)
    elif (cpus := options.get("cpus-per-gpu") or "").isdecimal() and "GPU" in size:
        size["CPU"] = float(cpus) * size["GPU"]
    if (memory := re.fullmatch(r"(\d+)([KMGT]?)B?", (options.get("mem") or "").upper())) and int(memory[1]):
        size["memory"] = int(memory[1]) * MEBIBYTE * 1024.0 ** ("KMGT".index(memory[2] or "M") - 1)
    return size


def options_for(size: Resources, options: Options) -> Options:
    """Adds what the options leave open, for a job of this size."""
    fixed, added = size_in(options), Options()
    if not options.keys() & {"cpus-per-task", "cpus-per-gpu"} and options.get("exclusive", "user"):
        added["cpus-per-task"] = f"{size['CPU']:.0f}"
    if "memory" in size and not options.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        added["mem"] = f"{-int(-size['memory'] // MEBIBYTE)}M"
    generic = [
        f"{'gpu' if name == 'GPU' else name}:{amount:.0f}"
        for name, amount in size.items()
        if name not in ("CPU", "memory", *fixed)
    ]
    if generic:
        added["gres"] = ",".join(filter(None, (options.get("gres"), *generic)))
    return {"job-name": "trialhead", **options, **added}

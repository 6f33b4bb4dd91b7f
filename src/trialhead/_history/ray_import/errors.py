"""Turns a trial's error.txt into failures."""

from __future__ import annotations

import re

from trialhead._model.specs import Failure

_HEADING = re.compile(r"^Failure # \d+ \(occurred at .*\)\n", re.MULTILINE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FRAME = re.compile(r'  File "(.*)", line (\d+)')
_RAYS_OWN = re.compile(r"[/\\]ray[/\\](tune|train|air|util|_private)[/\\]")
_RAISED = re.compile(r"([A-Za-z_][\w.]*)(?:\(([\w.]+)\))?(?:: (.*))?$", re.DOTALL)
_OUT_OF_MEMORY = re.compile(
    r"(?i)killed due to the node running low on memory|ray\.exceptions\.OutOfMemoryError"
)


def failures_in(text: str) -> list[Failure]:
    return [_failure(part.strip("\n")) for part in _HEADING.split(_COLOURS.sub("", text)) if part.strip()]


def _failure(text: str) -> Failure:
    if _OUT_OF_MEMORY.search(text):
        usage = [line for line in text.splitlines() if "Memory on the node" in line]
        return Failure(
            "memory", "Ray killed it, because its node ran low on memory.", error_text="".join(usage[:1])
        )
    lines = text.splitlines()
    frames = [(at, found) for at, line in enumerate(lines) if (found := _FRAME.match(line))]
    if not frames:
        died = "actor died" in text or "actor is dead" in text
        if not died:
            return Failure("worker", lines[0], hint="\n".join(lines[1:6]))
        exit_type = re.search(r"Worker exit type: (\w+)", text)
        hint = (
            f"Ray gives its exit type as {exit_type[1] if exit_type else 'unknown'}, and no exit status. "
            "A crash in "
            "native code, os._exit and the kernel's out-of-memory killer (see dmesg) all look like this."
        )
        return Failure("worker", "The trial's process died without an exception.", hint=hint)
    end = next((at for at in range(frames[-1][0], len(lines)) if lines[at][:1] not in ("", " ")), len(lines))
    raised = "\n".join(lines[end:]) or "Exception"
    match = _RAISED.match(raised)
    module, _, name = (match[2] or match[1] if match else "Exception").rpartition(".")
    detail = (match[3] or "") if match else raised
    theirs = [(at, found) for at, found in frames if not _RAYS_OWN.search(found[1])] or frames[-1:]
    shown = [
        line
        for at, _ in theirs
        for line in lines[at : at + 2]
        if line is lines[at] or line.startswith("    ")
    ]
    return Failure(
        "worker",
        name + (f": {detail.splitlines()[0]}" if detail else ""),
        traceback="\n".join(["Traceback (most recent call last):", *shown, raised, ""]),
        error_types=(f"{module or 'builtins'}:{name}",),
        error_text=detail,
        where=":".join(theirs[-1][1].groups()),
    )

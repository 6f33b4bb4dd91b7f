"""Describes an exception from the user's code, with their frames only."""

from __future__ import annotations

import os
import re
import traceback

from trialhead._model.specs import Cause, Failure
from trialhead._model.values import Values
from trialhead._storage import StorageError

PACKAGE_DIR = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_MAX_TEXT = 100_000


def describe_error(error: BaseException, cause: Cause, rank: int, launch_dir: str, facts: Values) -> Failure:
    summary = traceback.TracebackException.from_exception(error)
    if os.environ.get("RAY_AIR_FULL_TRACEBACKS") != "1":
        theirs = [frame for frame in summary.stack if not frame.filename.startswith(PACKAGE_DIR)]
        summary.stack = traceback.StackSummary.from_list(theirs)
    innermost = summary.stack[-1] if summary.stack else None
    text = _clip(str(summary))
    hint = ""
    if found := _path_left_behind(error, text, launch_dir):
        hint = (
            f"A trial runs in its own folder, not the one that you launched from, where {found} does exist. "
            "Use an absolute path, or set RAY_CHDIR_TO_TRIAL_DIR=0 to stay in the launch folder."
        )
        facts = {**facts, "exists_at": found}
    first_line = text.strip().partition("\n")[0][:500]
    return Failure(
        cause,
        type(error).__name__ + (f": {first_line}" if first_line else ""),
        rank,
        traceback=_clip("".join(summary.format())),
        error_types=tuple(f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-1]),
        error_text=text,
        where=f"{innermost.filename}:{innermost.lineno}" if innermost else "",
        hint=hint,
        facts=facts,
    )


def storage_facts(error: BaseException) -> Values:
    """What the driver needs to tell a failure of the run's storage from one of the trial."""
    if not isinstance(error, StorageError):
        return {}
    return {"storage": (error.operation, error.uri, error.kind, error.error)}


def _clip(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"


def _path_left_behind(error: BaseException, text: str, launch_dir: str) -> str | None:
    """A relative path that the error names, which exists from the launch folder but not from here."""
    filename = getattr(error, "filename", None)
    if isinstance(error, OSError) and isinstance(filename, (str, bytes, os.PathLike)):
        names = [os.fsdecode(filename)]
    elif isinstance(error, OSError) or re.search("(?i)not found|no such file|not exist", text):
        # Many libraries name the file only in their message.
        quoted = re.findall(r"""['"]([^'"\n]+)['"]""", text[:2000])
        names = [*quoted, *(word.strip(".,:;") for word in text[:2000].split() if "." in word or "/" in word)]
    else:
        return None
    for name in names:
        relative = os.path.relpath(name) if name.startswith(os.getcwd() + os.sep) else name
        there = os.path.join(launch_dir, relative)
        if relative and not os.path.exists(relative) and os.path.exists(there):
            return os.path.normpath(there)
    return None

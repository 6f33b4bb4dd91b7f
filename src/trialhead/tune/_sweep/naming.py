"""Trials' tags and folders, named as Ray names them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from trialhead._core.state import Job
from trialhead._model.capture import short_repr
from trialhead._os.variables import count_from_env
from trialhead._setup.location import timestamp
from trialhead.tune.search.sample import Function

_UNSAFE_IN_TAG = re.compile(r"[^a-zA-Z0-9_-]+")
_UNSAFE_IN_FOLDER = re.compile(r"[/()<>\\\x00-\x1f]")
_MAX_STEM_BYTES = 230  # With the timestamp, within the usual 255.


def tag_of(number: int, varied: Mapping[tuple[Any, ...], Any], space: Mapping[Any, Any]) -> str:
    """What `sample_from` computed is left out."""
    paths = sorted(
        (path for path in varied if not _is_computed(space, path)), key=lambda path: tuple(map(str, path))
    )
    values = ",".join(f"{_clean(_last_key(path))}={_clean(varied[path])}" for path in paths)
    return f"{number}_{values}" if values else str(number)


def folder_of(name: str, trial_id: str, tag: str) -> str:
    stem = f"{name}_{trial_id}_{tag}"[: count_from_env("TUNE_MAX_LEN_IDENTIFIER", 130)]
    stem = stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
    return _UNSAFE_IN_FOLDER.sub("_", f"{stem}_{timestamp()}")


def checkpoint_of(job: Job) -> str:
    return f"{job.folder}/checkpoint_{job.checkpoints_begun:06d}"


def _is_computed(space: Any, path: tuple[Any, ...]) -> bool:
    try:
        for key in path:
            space = space[key]
    except (LookupError, TypeError):  # The path leads through a choice, or a searcher made it up.
        return False
    return isinstance(space, Function)


def _last_key(path: tuple[Any, ...]) -> str:
    """A position in a list means little without the key before it."""
    named = max((index for index, key in enumerate(path) if not isinstance(key, int)), default=0)
    return "_".join(map(str, path[named:]))


def _clean(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if type(value) is int:
        value = short_repr(value)
    return _UNSAFE_IN_TAG.sub("_", getattr(value, "__name__", None) or str(value)).strip("_")[:130]

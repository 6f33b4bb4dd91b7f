"""Finds the innermost object that keeps the user's code or config from being pickled."""

from __future__ import annotations

import types
from collections.abc import Iterator
from functools import partial
from typing import Any

from trialhead._project.script_parts import code_objects
from trialhead._worker import payload


def find_unpicklable(parts: Iterator[tuple[str, Any]], seen: set[int]) -> tuple[list[str], Any] | None:
    """The names that lead to it, and the object."""
    for name, value in parts:
        if id(value) in seen:
            continue
        seen.add(id(value))
        try:
            payload.dump(value)
        except Exception:
            trail, innermost = find_unpicklable(_members(value), seen) or ([], value)
            return [name, *trail], innermost
    return None


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"variable `{name}`", cell.cell_contents
        for code in code_objects(value.__code__):
            yield from (
                (f"global `{n}`", value.__globals__[n]) for n in code.co_names if n in value.__globals__
            )
        yield "default arguments", (value.__defaults__, value.__kwdefaults__)
    elif isinstance(value, partial):
        yield from (("function", value.func), ("arguments", value.args), ("arguments", value.keywords))
    elif isinstance(value, types.MethodType):
        yield from (("`self`", value.__self__), ("method", value.__func__))
    elif isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"[{key!r}]", item) for key, item in items)
    else:
        members = getattr(value, "__dict__", {})
        yield from (
            (f"`{name}`", item) for name, item in members.items() if name not in ("__dict__", "__weakref__")
        )

"""Keeps start-up short: exports that are imported, and patterns that are compiled, at their first use."""

from __future__ import annotations

import contextlib
import gc
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, AnyStr, cast

_MANY_OBJECTS = 5000


def lazy_exports(
    package: str, names: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `names` has each module's exports, joined by spaces."""
    modules = {name: module for module, exported in names.items() for name in exported.split()}

    def find(name: str) -> Any:
        if name in modules:
            with collector_paused():
                value = getattr(importlib.import_module(modules[name], package), name)
            setattr(sys.modules[package], name, value)
            return value
        try:
            if not name.startswith("_"):
                return importlib.import_module(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{package}.{name}":
                raise
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*vars(sys.modules[package]), *modules})


class _LazyPattern:
    def __init__(self, pattern: Any, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return found


def lazy_pattern(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """For a module that every run imports. Use it through its methods: `re`'s functions won't take it."""
    return cast("re.Pattern[AnyStr]", _LazyPattern(pattern, flags))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no garbage, such as our own imports."""
    was_enabled, made = gc.isenabled(), gc.get_count()[0]
    if was_enabled:  # Else another thread has paused it, and may be enabling it just now.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] - made > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()  # This pair makes them old at once, where collections would walk them twice.
                gc.unfreeze()
            gc.enable()

"""Runs a function on a module once it is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _AFTER_IMPORT.actions[name] = action  # In a reused worker, this replaces the last trial's.
        if _AFTER_IMPORT not in sys.meta_path:
            sys.meta_path.insert(0, _AFTER_IMPORT)


class _AfterImport:
    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], object]] = {}  # By module.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                self.actions[name](module)

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


_AFTER_IMPORT = _AfterImport()

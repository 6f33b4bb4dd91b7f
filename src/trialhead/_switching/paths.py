"""Makes Ray's deep import paths work from one table, and the paths that stored pickles name."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec, PathFinder

from trialhead._switching.names import PATHS, RAY_CORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any

# Modules that pickles in stored runs name, such as error.pkl, and where their classes are now.
MOVED = {
    **{name: f"_{name}" for name in ("checkpoints", "checkpoints.checkpoint", "journal", "journal.errors")},
    **{name: f"_{name}" for name in ("model", "model.errors", "model.specs", "model.values", "storage")},
    **{f"storage.{name}": f"_storage.{name}" for name in ("address", "bucket", "client", "errors")},
    **{f"storage.{name}": f"_storage.{name}" for name in ("filesystems", "local")},
    **{f"model.{name}": f"_model.{name}" for name in ("events", "resources")},
    **dict.fromkeys(("core", "core.rows", "core.state"), "_history.pickled_grids"),
    **dict.fromkeys(("results.run", "results.statistics"), "_history.pickled_grids"),
    "results": "_history",
    "results.errors": "_history.errors",
    "results.result": "_result",
    **{f"tune.search.{name}": f"tune.search._{name}" for name in ("earlier", "space", "wrapper")},
    **{f"train.torch.{name}": f"train.torch._{name}" for name in ("mailbox", "sampler", "seeds")},
    "tune.schedulers._allocation": "tune.schedulers.resource_changing_scheduler",
    "tune.trainable.totals": "tune.trainable.trainable",
    "train.callback": "train.config",
}


def not_ours(name: str) -> str:
    advice = f"It is part of Ray, not of Tune or Train: import it from ray. {RAY_CORE[name]}"
    return f"trialhead has no {name!r}. {advice.rstrip()}"


class RayPaths:
    """An import finder."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("trialhead."):
            return None
        inner = name.removeprefix("trialhead.")
        # `from trialhead import x` drops the text of an AttributeError, and comes here.
        if inner in RAY_CORE:
            raise ImportError(not_ours(inner), name=name)
        if inner in MOVED:
            return ModuleSpec(name, _Moved(MOVED[inner]), is_package=True)  # type: ignore[arg-type]
        if inner not in PATHS:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Loader(spec.loader, PATHS[inner])  # type: ignore[assignment]
        if spec.submodule_search_locations is None and any(key.startswith(f"{inner}.") for key in PATHS):
            spec.submodule_search_locations = []
        return spec


class _Moved:
    """Stands in for a module that a stored pickle names."""

    def __init__(self, now: str) -> None:
        self._now = f"trialhead.{now}"

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: getattr(importlib.import_module(self._now), name)


class _Loader:
    """Loads our module of that name, if we have one, and adds the table's names to it."""

    def __init__(self, own: Any, names: dict[str, str]) -> None:
        self._own = own
        self._sources = {name: source for source, listed in names.items() for name in listed.split()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._own:
            self._own.exec_module(module)
        else:
            vars(module)["__all__"] = list(self._sources)
        otherwise = vars(module).get("__getattr__")

        def find(name: str) -> Any:
            if name in self._sources:
                return getattr(importlib.import_module(f"trialhead.{self._sources[name]}"), name)
            if otherwise:
                return otherwise(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find

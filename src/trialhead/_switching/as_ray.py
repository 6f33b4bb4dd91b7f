"""Under `trialhead run` or `install()`, `ray.tune`, `ray.train` and `ray.air` are ours. The rest is Ray's.

Ray takes a second to import and several to start, so neither happens until the script uses something that
only Ray has. Ray's own `__init__` then runs in the stand-in module, so that earlier imports stay valid.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

import trialhead
from trialhead._model.errors import MissingExtraError
from trialhead._switching import AS_RAY_VARIABLE, SHIM_FOLDER
from trialhead._switching.names import RAY_CORE, RAY_VERSION

_OURS = ("tune", "train", "air")
_USED_BY_RAY_DATA = ("ray.air.util", "ray.air.data_batch_type")
_OWN_CALLS = ("init", "shutdown", "is_initialized", "cluster_resources")
# Where Ray is not installed. No run is under way while a script asks, so all of the machine is available.
_WITHOUT_RAY = {
    "put": "put",
    "get": "get",
    "ObjectRef": "ObjectRef",
    "available_resources": "cluster_resources",
}


def install() -> None:
    """From here on, `ray.tune`, `ray.train` and `ray.air` are trialhead's, in this process and its trials.

    It does for a notebook what `trialhead run` does for a script. Call it before importing Ray's Tune or
    Train, or a library that uses them. A second call does nothing.
    """
    if any(isinstance(finder, StandIn) for finder in sys.meta_path):
        return
    if imported := [name for name in ("ray.tune", "ray.train") if name in sys.modules]:
        users = f", and {', '.join(found)} would go on using it" if (found := _users_of_rays_own()) else ""
        raise RuntimeError(
            f"Ray's own {imported[0]} is imported already{users}. Restart the kernel, and put "
            "`import trialhead; trialhead.install()` above all other imports. "
            "For a script, use `trialhead run`."
        )
    sys.path.insert(0, SHIM_FOLDER)
    os.environ[AS_RAY_VARIABLE] = "1"
    if rays := sys.modules.get("ray"):
        StandIn(rays).join_ray()
    else:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (SHIM_FOLDER, os.environ.get("PYTHONPATH"))))
        importlib.import_module("ray")


def _users_of_rays_own() -> list[str]:
    """The packages that have imported something from Ray's Tune or Train."""
    users = set()
    for name, module in list(sys.modules.items()):
        for value in list(getattr(module, "__dict__", {}).values()):
            if issubclass(type(value), (type, ModuleType, FunctionType)):
                home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
                if str(home).startswith(("ray.tune", "ray.train")):
                    users.add(name.partition(".")[0])
    return sorted(users - {"ray", "__main__", "__mp_main__"})


class StandIn:
    """Fills the module `ray`, and is the import finder for all that is under it."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._lock = threading.RLock()
        self._is_real = False
        self._init_options: dict[str, Any] | None = None

    def install(self) -> None:
        members = {name: _OwnCall(name, self) for name in _OWN_CALLS}
        vars(self._module).update(members, __path__=[], __version__=RAY_VERSION, __getattr__=self._attribute)
        sys.meta_path.insert(0, self)

    def join_ray(self) -> None:
        """Takes over Tune, Train and AIR in a `ray` that is Ray's own."""
        self._is_real = True
        for name in list(sys.modules):  # Ray Data may have imported these.
            if name.startswith("ray.air") and not name.startswith(_USED_BY_RAY_DATA):
                del sys.modules[name]
        vars(self._module).pop("air", None)
        self._answer_for_ours()
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("ray."):
            return None
        part = name.split(".")[1]
        if name == "ray.cloudpickle" and not self._is_real:  # Many scripts use it only to save checkpoints.
            return ModuleSpec(name, _Alias("cloudpickle"))  # type: ignore[arg-type]
        if part in _OURS and not name.startswith(_USED_BY_RAY_DATA):
            ours = f"trialhead{name.removeprefix('ray')}"
            if ours not in sys.modules and importlib.util.find_spec(ours) is None:
                raise ModuleNotFoundError(
                    f"No module named {name!r}. Here ray.{part} is trialhead.{part}, which "
                    "has Ray's public modules but not its internals. See docs/migrating.md.",
                    name=name,
                )
            return ModuleSpec(name, _Alias(ours))  # type: ignore[arg-type]
        if self._is_real and part not in _OURS:
            return None
        spec = _real_spec(name)
        if spec and not self._is_real:
            # Were Ray loaded here, it might import this very module, and Python would then run it again.
            return ModuleSpec(name, _AfterRay(self._load_ray))  # type: ignore[arg-type]
        self._load_ray(name)
        return spec

    def _attribute(self, name: str) -> Any:
        if name in (*_OURS, "cloudpickle"):
            return importlib.import_module(f"ray.{name}")
        if name not in RAY_CORE:  # Tools probe every module for names, and that must not load Ray.
            raise AttributeError(f"module 'ray' has no attribute {name!r}")
        if name in _WITHOUT_RAY and _real_spec() is None:
            return getattr(trialhead, _WITHOUT_RAY[name])
        self._load_ray(f"ray.{name}")
        return getattr(self._module, name)

    def implementation(self, name: str) -> Any:
        if self._is_real:
            return getattr(self._module, name)
        return self._init if name == "init" else getattr(trialhead, name)

    def _init(self, address: str | None = None, **options: Any) -> Any:
        cluster = address or os.environ.get("RAY_ADDRESS") or "local"
        if cluster not in ("local", "slurm"):
            if _real_spec() is None:
                raise MissingExtraError(f"The cluster at {cluster!r}", "ray", "ray")
            self._load_ray("ray.init")
            return self._module.init(address, **options)
        first = not trialhead.is_initialized()
        context = trialhead.init(address, **options)
        if first:
            self._init_options = {"address": address, **options}
        return context

    def _load_ray(self, wanted: str) -> None:
        with self._lock:
            if self._is_real:
                return
            spec = _real_spec()
            if spec is None or spec.loader is None:
                advice = RAY_CORE.get(wanted.split(".")[1], "")
                raise ModuleNotFoundError(
                    f"{wanted} is not part of Tune or Train, so it needs Ray itself: `pip install ray`. "
                    f"{advice}".rstrip(),
                    name="ray",
                )
            self._is_real = True
            self._become(spec)
            # Ray's own processes have no use for the stand-in.
            others = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p != SHIM_FOLDER]
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
            if self._init_options is not None and trialhead.is_initialized():
                trialhead.shutdown()  # From here on, runs share the Ray instance that the script asked for.
                self._module.init(**self._init_options)

    def _become(self, spec: ModuleSpec) -> None:
        assert spec.loader
        members = vars(self._module)
        sys.modules.pop("ray.cloudpickle", None)
        for name in (*_OWN_CALLS, "cloudpickle", "__getattr__"):
            members.pop(name, None)
        members.update(vars(importlib.util.module_from_spec(spec)))
        spec.loader.exec_module(self._module)
        self._answer_for_ours()

    def _answer_for_ours(self) -> None:
        members = vars(self._module)
        rays = members["__getattr__"]
        members["__getattr__"] = lambda name: self._attribute(name) if name in _OURS else rays(name)


class _OwnCall:
    """`ray.init` or a companion. It is looked up at each call, as Ray may be loaded after it is imported."""

    def __init__(self, name: str, stand_in: StandIn) -> None:
        self.__name__, self._stand_in = name, stand_in

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._stand_in.implementation(self.__name__)(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"ray:{self.__name__}",)


def _real_spec(name: str = "ray") -> ModuleSpec | None:
    spec = PathFinder.find_spec("ray", [entry for entry in sys.path if entry != SHIM_FOLDER])
    if not (spec and spec.origin):  # A stray folder named ray is not Ray.
        return None
    if name == "ray":
        return spec
    return PathFinder.find_spec(name, [os.path.join(os.path.dirname(spec.origin), *name.split(".")[1:-1])])


class _Alias:
    """Imports a module under a second name, so that its classes exist only once."""

    def __init__(self, target: str) -> None:
        self._target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)


class _AfterRay:
    """Loads Ray, and then gives Ray's own module of that name."""

    def __init__(self, load_ray: Callable[[str], None]) -> None:
        self._load_ray = load_ray

    def create_module(self, spec: ModuleSpec) -> None:
        self._load_ray(spec.name)
        self._rays = importlib.import_module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._rays

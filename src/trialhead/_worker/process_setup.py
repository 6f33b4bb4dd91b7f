"""Makes a forked worker look like a fresh process that was started for its job."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def set_threads(granted: int) -> None:
    """A count that the user exported wins over the job's CPUs."""
    omp = _count(os.environ.setdefault("OMP_NUM_THREADS", str(granted)), granted)
    blas = _count(os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"), omp)
    if omp == blas == 1:
        return  # As the template loaded them.
    # Libraries that are loaded already have read the variables, so they must be told.
    if "numpy" in sys.modules or "torch" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits({"openmp": omp, "blas": blas})
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(omp)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(omp)


def _count(text: str | None, default: int) -> int:
    first = (text or "").partition(",")[0].strip()
    return max(1, int(first)) if first.isdigit() else default


def seed_generators(seed: int | None) -> None:
    """Without this, every fork of the template would draw the same numbers."""
    if seed is None:  # Python reseeds `random` itself after a fork.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed(memoryview(os.urandom(16)).cast("I").tolist())
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        return
    random.seed(seed)
    for_numpy = divmod(seed, 1 << 32) if seed >> 32 else seed  # It takes 32 bits at a time.
    _when_imported("numpy.random", lambda module: module.seed(for_numpy))
    _when_imported("torch", lambda module: module.manual_seed(seed))


def prepare_for_ray() -> None:
    if "TRIALHEAD_RAY_NAMESPACE" in os.environ:
        from trialhead._worker import ray_core

        ray_core.prepare(_when_imported)


def _when_imported(name: str, action: Callable[[Any], object]) -> None:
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

"""What a worker knows about the libraries that users train with. It imports none of them itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from trialhead._worker.after_import import when_imported


class Framework(NamedTuple):
    """`seed`, `reseed` and `set_threads` take the library's module first."""

    seed: Callable[..., object] | None = None
    reseed: Callable[[Any], object] | None = None  # From the system's entropy.
    set_threads: Callable[[Any, int], object] | None = None
    has_native_pools: bool = False  # OpenMP's or a BLAS's, which threadpoolctl sets.
    tensor_class: str = ""
    to_number: Callable[[Any], Any] = float  # For a tensor. One of several values is returned as it is.
    lazy_modules: tuple[str, ...] = ()  # Imported on first use, which would cost each trial most of a second.


def _seed_torch(torch: Any, seed: int) -> None:
    """torch formats the whole stack for each kind of device, which makes a new process read those files."""
    had_limit, limit = hasattr(sys, "tracebacklimit"), getattr(sys, "tracebacklimit", 0)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        sys.tracebacklimit = limit
        if not had_limit:
            del sys.tracebacklimit


# By the name of the library's module.
FRAMEWORKS = {
    "numpy": Framework(has_native_pools=True, lazy_modules=("numpy.random",)),
    "numpy.random": Framework(
        seed=lambda it, seed: it.seed(divmod(seed, 1 << 32) if seed >> 32 else seed),  # 32 bits at a time.
        reseed=lambda it: it.seed(memoryview(os.urandom(16)).cast("I").tolist()),
    ),
    "pyarrow": Framework(set_threads=lambda it, count: it.set_cpu_count(count)),
    "torch": Framework(
        seed=_seed_torch,
        reseed=lambda it: it.default_generator.seed(),
        set_threads=lambda it, count: it.set_num_threads(count),
        has_native_pools=True,
        tensor_class="Tensor",
        to_number=lambda tensor: tensor.detach().item() if tensor.numel() == 1 else tensor,
        lazy_modules=("torch._dynamo",),
    ),
}
_WITH_TENSORS = [(name, framework) for name, framework in FRAMEWORKS.items() if framework.tensor_class]


def framework_of(value: Any) -> Framework | None:
    """The library whose tensor this is, if it is one."""
    for name, framework in _WITH_TENSORS:
        if (module := sys.modules.get(name)) and isinstance(value, getattr(module, framework.tensor_class)):
            return framework
    return None


def set_threads(granted: int) -> None:
    """A count that the user exported wins over the job's CPUs."""
    omp = _count(os.environ.setdefault("OMP_NUM_THREADS", str(granted)), granted)
    blas = _count(os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"), omp)
    if omp == blas == 1:
        return  # As the template loaded them.
    # Libraries that are loaded already have read the variables, so they must be told.
    if any(framework.has_native_pools for _, framework in _loaded()):
        from threadpoolctl import threadpool_limits

        threadpool_limits({"openmp": omp, "blas": blas})
    for module, framework in _loaded():
        if framework.set_threads:
            framework.set_threads(module, omp)


def seed_generators(seed: int | None) -> None:
    """Without this, every fork of the template would draw the same numbers."""
    if seed is None:  # Python reseeds `random` itself after a fork.
        for module, framework in _loaded():
            if framework.reseed:
                framework.reseed(module)
        return
    pid = os.getpid()  # A trial's own forks draw other numbers, whenever they import it.
    when_imported("random", lambda random: os.getpid() == pid and random.seed(seed))
    for name, framework in FRAMEWORKS.items():
        if framework.seed:
            when_imported(name, partial(framework.seed, seed=seed))


def _loaded() -> Iterator[tuple[Any, Framework]]:
    return ((module, it) for name, it in FRAMEWORKS.items() if (module := sys.modules.get(name)))


def _count(text: str | None, default: int) -> int:
    first = (text or "").partition(",")[0].strip()
    return max(1, int(first)) if first.isdigit() else default

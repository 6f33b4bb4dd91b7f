"""Lets a worker, which is not one of Ray's, call Ray Core. On first use it connects as a driver."""

from __future__ import annotations

import copyreg
import functools
import os
from collections.abc import Callable
from typing import Any

from trialhead._worker.after_import import when_imported

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # How `ray job submit` hands a runtime_env to `ray.init`.
NAMESPACE = "TRIALHEAD_RAY_NAMESPACE"
GROUP = "TRIALHEAD_PLACEMENT_GROUP"  # The reservation whose spare bundles are for this worker's children.

_has_left_group = False
_rays_own: list[tuple[type, str, Any]] = []  # The attributes that were replaced to join the group.


def let_references_travel() -> None:
    """Object references and actor handles keep their owner only through Ray's own pickler."""
    import ray

    for kind in (ray.ObjectRef, ray.actor.ActorHandle):
        copyreg.pickle(kind, _reduce)


def _reduce(reference: Any) -> tuple[Any, ...]:
    import ray

    return _connect_and_load, (ray.get_runtime_context().gcs_address, ray.cloudpickle.dumps(reference))


def _connect_and_load(address: str, pickled: bytes) -> Any:
    import ray

    connect(address)
    return ray.cloudpickle.loads(pickled)


@functools.cache  # A reused worker is prepared once.
def prepare() -> None:
    when_imported("ray._private.worker", _set_defaults)  # Under `trialhead run`, `ray` itself is a stand-in.
    when_imported("ray.data", lambda _: connect())  # A data set that it was given would not connect.


def connect(address: str | None = None) -> None:
    import ray

    if not ray.is_initialized():
        ray.init(address, logging_level="WARNING")
    let_references_travel()


def leave_group() -> None:
    """A trial that calls `fit()` gives up its group, and Ray would refuse tasks that name it."""
    global _has_left_group
    _has_left_group = True
    while _rays_own:
        setattr(*_rays_own.pop())


def _set_defaults(module: Any) -> None:
    """A task inherits its caller's namespace and placement group. Ray has no public way to let a driver."""
    from ray._raylet import PlacementGroupID

    module.connect = functools.partial(_connect_in_the_runs_namespace, module.connect)
    if GROUP in os.environ and not _has_left_group:
        for name, value in (
            ("placement_group_id", PlacementGroupID.from_hex(os.environ[GROUP])),
            ("should_capture_child_tasks_in_placement_group", True),
        ):
            _rays_own.append((module.Worker, name, getattr(module.Worker, name)))
            setattr(module.Worker, name, value)


def _connect_in_the_runs_namespace(rays: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not (options.get("namespace") or getattr(options.get("job_config"), "ray_namespace", None)):
        options["namespace"] = os.environ[NAMESPACE]
    return rays(*arguments, **options)

"""Functions that run inside Ray's own worker processes.

They are sent by value and need only Ray, since trialhead may be installed only where the start command leads.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

# Undoes the job's start command, which Ray would retry in silence if it were wrong.
# It also undoes the Python of a `pip`, `uv` or `conda` environment.
PLAIN_ENVIRONMENT = {"py_executable": ""}


def gpu_ids() -> list[str]:
    """Ray tells only a task inside a bundle which GPUs that bundle has."""
    import ray

    return list(map(str, ray.get_gpu_ids()))


class Occupant:
    """Takes up a trial's own bundle, so that the trial's tasks and actors go to its spare ones."""

    def gpu_ids(self) -> list[str]:
        return gpu_ids()


def autoscaler_config(port: str) -> dict[str, Any] | None:
    """From the head's monitor process: empty if it scales nothing, and None if it can't be seen."""
    import psutil
    import yaml

    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if not any("autoscaler" in word and word.endswith("monitor.py") for word in words[:3]):
            continue
        options = dict(word.split("=", 1) for word in words if "=" in word)
        if not options.get("--gcs-address", "").endswith(f":{port}"):
            continue
        if "--autoscaling-config" not in options:
            return {}
        with contextlib.suppress(OSError, psutil.Error, yaml.YAMLError):
            file = os.path.join(process.cwd(), os.path.expanduser(options["--autoscaling-config"]))
            with open(file, encoding="utf-8") as stream:
                config = yaml.safe_load(stream)
            return {key: config[key] for key in ("available_node_types", "max_workers") if key in config}
    return None

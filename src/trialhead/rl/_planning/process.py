"""Plans in a process of its own, which sees no GPU and whose fake process group meets no real one."""

from __future__ import annotations

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import cloudpickle

from trialhead._engines.launchers.fork.template import recipe_for
from trialhead._os.gpus import VISIBLE_DEVICES
from trialhead._setup.init import current_settings
from trialhead.rl._spec import Device, RunSpec
from trialhead.rl.plan import Plan

_CHOSEN = ("gradient_checkpointing", "micro_batch_tokens", "generation_cache_tokens")
_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as it; it.serve(sys.argv[1])"


def plan(spec: RunSpec, learner: Device, sampler: Device, tries_task: bool) -> tuple[dict[str, Any], Plan]:
    """The chosen fields of the spec, and the plan. Raises what the process did."""
    recipe = recipe_for(current_settings())
    with tempfile.TemporaryDirectory(prefix="rl-plan-") as folder:
        file = Path(folder, "exchange")
        file.write_bytes(cloudpickle.dumps((spec, learner, sampler, tries_task)))
        ended = subprocess.run(
            [*recipe.command, "-c", _START, file, *recipe.path],
            env={**recipe.env, **dict.fromkeys(VISIBLE_DEVICES, "")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if ended.returncode:
            raise RuntimeError(f"Planning ended with exit code {ended.returncode}:\n{ended.stderr[-2000:]}")
        answer, trace = pickle.loads(file.read_bytes())
    if isinstance(answer, Exception):
        raise answer from RuntimeError(f"In the planning process:\n{trace}")
    return answer[0], answer[1]


def serve(path: str) -> None:
    file = Path(path)
    try:
        file.write_bytes(cloudpickle.dumps((_planned(*pickle.loads(file.read_bytes())), "")))
    except Exception as error:
        file.write_bytes(cloudpickle.dumps((error, traceback.format_exc())))
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes a second.


def _planned(
    spec: RunSpec, learner: Device, sampler: Device, tries_task: bool
) -> tuple[dict[str, Any], Plan]:
    from trialhead.rl import _models
    from trialhead.rl._episodes import dry_run
    from trialhead.rl._episodes.chat import load_chat
    from trialhead.rl._planning.choice import Planner

    chat, tried = load_chat(spec), []
    if tries_task:  # Rewards are tried in forks, so before torch starts any thread.
        tried = [
            *dry_run.try_template(spec, chat),
            *dry_run.try_rewards(spec, chat, _models.context_length(spec)),
        ]
    spec, made = Planner(spec, chat, learner, sampler).plan()
    chosen = {name: getattr(spec, name) for name in _CHOSEN}
    return chosen, dataclasses.replace(made, notes=[*made.notes, *tried])

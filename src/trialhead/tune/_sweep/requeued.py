"""In a batch job that has been requeued, the same `fit()` goes on with the sweep that it began before."""

from __future__ import annotations

import dataclasses

from msgspec.structs import replace

from trialhead._engines.protocol import BatchJob
from trialhead._history.reader import open_run
from trialhead._model.errors import NotARunError
from trialhead._model.layout import sweep_address
from trialhead._setup.location import earlier_run, parent_storage
from trialhead.tune._sweep.arguments import Sweep
from trialhead.tune.config import ResumeConfig, RunConfig


def as_restore(sweep: Sweep, job: BatchJob) -> Sweep | None:
    """None if there is nothing to go on with, or the script restores by itself."""
    if sweep.stored:
        earlier_run(job, "tune", sweep.stored.storage.parent(), sweep.stored.name)
        return None
    config = sweep.run_config or RunConfig()
    parent = parent_storage(config.storage_path, config.storage_filesystem)
    found = earlier_run(job, "tune", parent, config.name, sweep.param_space, sweep.trainable)
    if found is None:
        return None
    storage, earlier = found
    filesystem = config.storage_filesystem
    path = storage.path if filesystem else storage.uri
    try:
        stored = open_run(path, filesystem)
    except NotARunError:
        return None
    ids = [created.run_id for created in stored.state.sweeps]
    if earlier.run_id not in ids:
        return None
    if earlier.run_id != ids[-1]:
        stored = open_run(sweep_address(path, ids.index(earlier.run_id) + 1), filesystem)
    tune_config = sweep.tune_config
    if tune_config and stored.state.steering:  # What `trialhead set` changed still holds.
        tune_config = dataclasses.replace(tune_config, **stored.state.steering.limits)
    resume = ResumeConfig(unfinished="skip" if stored.outcome == "finished" else "resume")
    return replace(sweep, stored=stored, resume=resume, tune_config=tune_config)

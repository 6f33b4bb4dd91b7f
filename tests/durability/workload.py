"""A user's script for the crash tests: it starts a run or goes on with it, and notes what it does in a tally.

Usage: workload.py SETTINGS_JSON
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

DEFAULTS = {
    "kind": "tune",
    "trials": 4,
    "steps": 5,
    "at_once": 2,
    "keep": None,
    "size": 30_000,
    "retries": -1,
}


def content(trial, step, rank, size):
    return random.Random(f"{trial}/{step}/{rank}").randbytes(size)


def work(settings, api, trial, rank=0, ranks=1):
    def note(word, step):
        tally = os.open(settings["tally"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(tally, f"{word} {trial} {step} {os.getpid()}\n".encode())
        os.close(tally)

    done = 0
    if saved := api.get_checkpoint():
        with saved.as_directory() as folder:
            done = int(Path(folder, "step").read_text())
            for other in range(ranks):
                assert Path(folder, f"rank{other}").read_bytes() == content(
                    trial, done, other, settings["size"]
                )
    note("start", done)
    for step in range(done + 1, settings["steps"] + 1):
        note("step", step)
        with tempfile.TemporaryDirectory() as folder:
            if rank == 0:
                Path(folder, "step").write_text(str(step))
            Path(folder, f"rank{rank}").write_bytes(content(trial, step, rank, settings["size"]))
            api.report(
                {"step": step, "pair": (trial, float("nan"))},
                checkpoint=api.Checkpoint.from_directory(folder),
            )
        note("returned", step)
        while settings.get("hold") == [trial, step] and not os.path.exists(settings["tally"] + ".go"):
            time.sleep(0.02)


def run_config(api, settings, **more):
    return api.RunConfig(
        name="run",
        storage_path=settings["storage"],
        failure_config=api.FailureConfig(max_failures=settings["retries"]),
        checkpoint_config=api.CheckpointConfig(num_to_keep=settings["keep"]),
        **more,
    )


def sweep(settings):
    from trialhead import tune

    def trainable(config):
        work(settings, tune, config["trial"])

    path = f"{settings['storage']}/run"
    if tune.Tuner.can_restore(path):
        tuner = tune.Tuner.restore(path, trainable)
    else:
        tuner = tune.Tuner(
            trainable,
            param_space={
                "trial": tune.grid_search(list(range(settings["trials"]))),
                "noise": tune.uniform(0, 1),
            },
            tune_config=tune.TuneConfig(max_concurrent_trials=settings["at_once"]),
            run_config=run_config(tune, settings, verbose=1),
        )
    assert not tuner.fit().errors


def training(settings):
    from trialhead.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from trialhead import train

    DataParallelTrainer(
        lambda: work(settings, train, 0, train.get_context().get_world_rank(), 2),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=run_config(train, settings),
    ).fit()


if __name__ == "__main__":
    import trialhead

    trialhead.init(num_cpus=2)
    given = {**DEFAULTS, **json.loads(sys.argv[1])}
    (sweep if given["kind"] == "tune" else training)(given)

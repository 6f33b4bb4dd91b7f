"""The code of the stored runs. As a script, it makes them in ./runs."""

import math
import os
import signal
import tempfile
import time
from pathlib import Path

from trialhead.train.v2.api.data_parallel_trainer import DataParallelTrainer

from trialhead import train, tune

API_KEY = "sk-not-a-real-key-123"


def steps(api, last, x, fails):
    """With `fails`, the first attempt raises after step 2."""
    done = 0
    if saved := api.get_checkpoint():
        with saved.as_directory() as folder:
            done = int(Path(folder, "step").read_text())
    for step in range(done + 1, last + 1):
        metrics = {"score": x * step, "start": done, "noise": math.nan, "shape": (x, step)}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            api.report(metrics, checkpoint=api.Checkpoint.from_directory(folder))
        if fails and step == 2:
            raise ValueError("the disk hiccuped")
        yield step


def trainable(config):
    print("training with x =", config["x"])
    for step in steps(tune, 4, config["x"], fails=config["x"] == 2):
        if (config["x"], step) == (3, 2) and "INTERRUPT" in os.environ:
            os.kill(int(os.environ["INTERRUPT"]), signal.SIGINT)
            time.sleep(600)


def sweep(storage):
    return tune.Tuner(
        trainable,
        param_space={"x": tune.grid_search([1, 2, 3]), "rate": tune.uniform(0, 1), "layers": (8, 4)},
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            scheduler=tune.schedulers.ASHAScheduler(max_t=10, grace_period=2),
            max_concurrent_trials=1,
            seed=1,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=storage,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=2),
            failure_config=tune.FailureConfig(max_failures=1),
        ),
    ).fit()


def leaky(config):
    print("logging in with", config["api_key"])
    tune.report({"score": config["x"], "key_length": len(config["api_key"])})
    if config["x"] == 2 and "REFUSED" in os.environ:
        raise PermissionError(f"{config['api_key']} was refused")


def reused(storage):
    """Two sweeps under one name, with a secret. The first has a failed trial."""
    for values in ([1, 2], [30]):
        space = {"x": tune.grid_search(values), "api_key": API_KEY}
        tune.Tuner(leaky, param_space=space, run_config=tune.RunConfig("reused", storage)).fit()


def loop(config):
    list(steps(train, config["epochs"], 10, fails=train.get_context().get_world_rank() == 1))


def training(storage, epochs):
    return DataParallelTrainer(
        loop,
        train_loop_config={"epochs": epochs},
        scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=train.RunConfig(
            name="train",
            storage_path=storage,
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
            failure_config=train.FailureConfig(max_failures=1),
        ),
    ).fit()


if __name__ == "__main__":
    training("runs", epochs=3)
    os.environ["REFUSED"] = "1"
    reused("runs")
    os.environ["INTERRUPT"] = str(os.getpid())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sweep("runs")

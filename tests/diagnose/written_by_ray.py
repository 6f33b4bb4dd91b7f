"""Has real Ray Tune and Ray Train write result folders. Run it only where Ray can't reach a network."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import ray
from ray import train, tune
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

STORAGE = sys.argv[1]


def save(metrics, library=tune):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.txt").write_text(str(metrics))
        library.report(metrics, checkpoint=library.Checkpoint.from_directory(folder))


def sweep(name, trainable, space, keep=None, **settings):
    tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1, **settings),
        run_config=tune.RunConfig(
            name=name,
            storage_path=STORAGE,
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(num_to_keep=keep),
        ),
    ).fit()


def breaks(config):
    for step in range(1, 4):
        save({"loss": config["x"] / step})
    if config["x"] == 3:
        raise ValueError("[bold]bad shard\x1b[2J")
    if config["x"] == 4:
        os._exit(7)


def starts_slowly(config):
    for step in range(1, 9):
        tune.report({"score": min(step / (1 + 5 * config["x"]), 1) * (1 + config["x"])})


def hangs(config):
    save({"loss": config["x"]})
    tune.report({"loss": config["x"] / 2})
    if config["x"] == 2:
        time.sleep(600)


def learns(config):
    start = 0
    if checkpoint := tune.get_checkpoint():
        start = eval(Path(checkpoint.path, "state.txt").read_text())["step"]
    for step in range(start + 1, 10):
        save({"loss": 1 / step / config["depth"], "step": step})
        if step == 2 and tune.get_context().get_trial_id().endswith("2"):
            keep_a_killed_copy("learning", trials=3)


class Counts(tune.Trainable):
    count = trials = 0

    def reset_config(self, config):
        self.count, self.trials = 0, self.trials + 1
        return True

    def step(self):
        if self.trials == 3 and self.count == 3:
            keep_a_killed_copy("counting", trials=4, steps=3)
        self.count += 1
        return {"loss": (self.config["x"] - 0.3) ** 2, "count": self.count}

    def save_checkpoint(self, folder):
        return {"count": self.count}


class UntilCopied(tune.Stopper):
    def __init__(self, name):
        self.copy = Path(STORAGE, "more", f"{name}-killed")

    def __call__(self, trial_id, result):
        return result["training_iteration"] >= 4

    def stop_all(self):
        return self.copy.exists() and sys.argv[1:2] == [STORAGE]  # Only in this script.


def keep_a_killed_copy(name, trials, steps=2):
    """In a trial, which holds still until Ray has stored all that came before."""
    run, copy = Path(STORAGE, "more", name), Path(STORAGE, "more", f"{name}.copy")
    while True:
        time.sleep(0.3)
        shutil.rmtree(copy, ignore_errors=True)
        with contextlib.suppress(OSError, ValueError):
            [state] = shutil.copytree(run, copy).glob("experiment_state-*.json")
            last = [json.loads(it[1])["last_result"] for it in json.loads(state.read_text())["trial_data"]]
            rows = sum(len(file.read_text().splitlines()) for file in copy.glob("*/result.json"))
            if sum(it.get("training_iteration", 0) for it in last) == rows == 4 * (trials - 1) + steps:
                return copy.rename(copy.with_name(f"{name}-killed"))


def cut_off(name, trainable, space, checkpoints, **settings):
    tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig("min", "loss", reuse_actors=True, max_concurrent_trials=1, **settings),
        run_config=tune.RunConfig(
            name, f"{STORAGE}/more", checkpoint_config=checkpoints, stop=UntilCopied(name), verbose=0
        ),
    ).fit()


def loop():
    shutil.copytree(Path(STORAGE, "training"), Path(STORAGE, "training-begun"))
    for epoch in range(1, 5):
        save({"epoch": epoch, "loss": 1 / epoch}, train)
        if epoch == 2:
            train.get_all_reported_checkpoints()  # Waits until Ray has listed them.
            shutil.copytree(Path(STORAGE, "training"), Path(STORAGE, "training-killed"))


def has_hung(run):
    """Ray copies its files to storage every so often, one by one."""
    [state] = run.glob("experiment_state-*.json")
    trials = [list(map(json.loads, trial)) for trial in json.loads(state.read_text())["trial_data"]]
    steps = [runtime["last_result"].get("training_iteration") for _, runtime in trials[:2]]
    rows = sum(len(file.read_text().splitlines()) for file in run.glob("*/result.json"))
    return steps == [2, 2] and rows == 4


def interrupt_the_second_trial():
    """First keeps a copy of the folder, which is what a driver that was killed would have left."""
    run, copy = Path(STORAGE, "interrupted"), Path(STORAGE, "killed")
    while True:
        time.sleep(0.3)
        shutil.rmtree(copy, ignore_errors=True)
        with contextlib.suppress(OSError, ValueError):
            if has_hung(run) and has_hung(shutil.copytree(run, copy)):
                break
    with Path(STORAGE, "live.json").open("w") as file:
        subprocess.run([sys.executable, "-m", "trialhead", "status", copy, "--json"], stdout=file)
    os.kill(os.getpid(), signal.SIGINT)


os.environ |= {
    "TUNE_GLOBAL_CHECKPOINT_S": "1",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_health_check_timeout_ms": "60000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Or it looks for new files ten times a second.
}
sys.modules["ray.dashboard.optional_deps"] = None  # Ray starts much sooner without the dashboard's libraries.
for tries_left in reversed(range(5)):  # Ray gives its agents a fixed time, which a busy machine may miss.
    try:
        ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=100_000_000)
        break
    except Exception:
        ray.shutdown()
        if not tries_left:
            raise
del sys.modules["ray.dashboard.optional_deps"]
lowest_loss = {"metric": "loss", "mode": "min"}
sweep("broken", breaks, {"x": tune.grid_search([1, 2, 3, 4])}, keep=1, **lowest_loss)
sweep("same", lambda config: {"loss": 0.69}, {"x": tune.uniform(0, 1)}, num_samples=4, **lowest_loss)
sweep(
    "hasty",
    starts_slowly,
    {"x": tune.grid_search([0.9, 0.6, 0.3, 0.1, 0.8, 1.0, 0.7, 0.5, 0.95])},
    metric="score",
    mode="max",
    scheduler=ASHAScheduler(max_t=8, reduction_factor=2),
)
cut_off(
    "learning",
    tune.with_resources(learns, {"cpu": 0.5}),
    {
        "depth": tune.grid_search([1, 2]),
        "model": {"width": tune.choice([8, 16, 32]), "shape": (3, 3)},
        "api_key": "hunter2-hunter2",
    },
    tune.CheckpointConfig(num_to_keep=1),
    num_samples=3,
    scheduler=ASHAScheduler(max_t=20, grace_period=5, reduction_factor=2),
)
cut_off(
    "counting",
    Counts,
    {"x": tune.uniform(0, 1)},
    tune.CheckpointConfig(checkpoint_frequency=2),
    num_samples=6,
    search_alg=OptunaSearch(seed=1),
)
settings = [eval(line, {"tune": tune}) for line in sys.argv[2:]]
Path(STORAGE, "more", "settings.pkl").write_bytes(ray.cloudpickle.dumps(settings))
kept = train.CheckpointConfig(num_to_keep=2)
DataParallelTrainer(
    loop, run_config=train.RunConfig(name="training", storage_path=STORAGE, checkpoint_config=kept)
).fit()
threading.Thread(target=interrupt_the_second_trial, daemon=True).start()
sweep("interrupted", hangs, {"x": tune.grid_search([1, 2, 3])}, **lowest_loss)

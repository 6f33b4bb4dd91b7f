"""No false alarms: real runs of many shapes in which nothing is wrong."""

import math
import random

import trialhead
from tests.diagnose.reading import problems
from tests.support.gangs import fit
from tests.support.sweeps import report_saved, saved_in, sweep
from trialhead import train, tune
from trialhead.tune import schedulers

# Each domain, and where a value lies in it, from 0 to 1.
DOMAINS = {
    "lr": (tune.loguniform(1e-5, 1e-1), lambda lr: (math.log10(lr) + 5) / 4),
    "dropout": (tune.uniform(0.1, 0.6), lambda rate: (rate - 0.1) * 2),
    "width": (tune.randint(16, 513), lambda width: (width - 16) / 496),
    "decay": (tune.quniform(0.5, 1.5, 0.001), lambda decay: decay - 0.5),
    "batch": (tune.choice([16, 32, 64, 128, 256]), lambda size: math.log2(size / 16) / 4),
    "optimizer": (tune.choice(["sgd", "adam", "lion"]), {"sgd": 0, "adam": 0.5, "lion": 1}.get),
}
VALLEYS = (lambda d: d * d, abs, lambda d: 1 - math.exp(-8 * d * d), lambda d: d * d * (3 if d > 0 else 1))


def problem(draw):
    """A space, and a config's flaw: from 0 at an optimum that is well inside every range, up to 1."""
    keys = [draw.choice(["lr", "dropout"]), *draw.sample(sorted(DOMAINS), draw.randint(0, 3))]
    valley = draw.choice(VALLEYS)
    parts = {key: (DOMAINS[key][1], draw.uniform(0.25, 0.75), draw.uniform(0.5, 2)) for key in keys}

    def flaw(config):
        total = sum(
            weight * valley(place(config[key]) - best) for key, (place, best, weight) in parts.items()
        )
        return total / (1 + total)

    return {key: DOMAINS[key][0] for key in keys}, flaw


def one_step(folder, draw, **settings):
    space, flaw = problem(draw)
    noise, metric = draw.choice([0, 0.005, 0.03]), draw.choice(["loss", "accuracy", "score"])

    def trainable(config):
        loss = flaw(config) + random.gauss(0, noise)
        return {"loss": loss, "accuracy": round(1 - loss, 3), "score": 100 / (0.5 + loss)}

    settings = {"metric": metric, "mode": "min" if metric == "loss" else "max", **settings}
    settings.setdefault("num_samples", draw.randint(4, 32))
    return sweep(folder, trainable, space, seed=draw.getrandbits(30), verbose=0, **settings)


def without_a_metric(folder, draw):
    return one_step(folder, draw, metric=None, mode=None)


def guided(folder, draw):
    from trialhead.tune.search.optuna import OptunaSearch

    searcher = draw.choice(["auto", OptunaSearch(seed=draw.getrandbits(30))])
    return one_step(
        folder, draw, search_alg=searcher, num_samples=20, max_concurrent_trials=draw.randint(1, 2)
    )


def stopped_early(folder, draw):
    space, flaw = problem(draw)
    steps, noise, pace = draw.randint(6, 16), draw.choice([0, 0.003, 0.02]), draw.uniform(1, 4)
    scheduler = draw.choice(
        [
            schedulers.ASHAScheduler(max_t=steps, reduction_factor=draw.randint(2, 4)),
            schedulers.ASHAScheduler(max_t=steps, grace_period=3, reduction_factor=2),
            schedulers.MedianStoppingRule("training_iteration", grace_period=2),
        ]
    )

    def trainable(config):
        own_pace = pace * random.uniform(0.95, 1.05)
        for step in range(1, steps + 1):
            accuracy = (1 - flaw(config)) * (1 - math.exp(-step / own_pace)) + random.gauss(0, noise)
            tune.report({"val": {"accuracy": accuracy, "loss": 1 - accuracy}})

    metric, mode = draw.choice([("val/accuracy", "max"), ("val/loss", "min")])
    settings = {"num_samples": draw.randint(8, 28), "seed": draw.getrandbits(30), "verbose": 0}
    return sweep(folder, trainable, space, metric=metric, mode=mode, scheduler=scheduler, **settings)


def grid(folder, draw):
    """Repeated on purpose, to measure noise."""
    sizes = [2**power for power in range(draw.randint(2, 5))]
    space = {"depth": tune.grid_search(sizes), "norm": tune.grid_search([True, False])}

    def trainable(config):
        return {"error": 1 / config["depth"] - 0.1 * config["norm"] + random.gauss(0, 0.02)}

    settings = {"num_samples": draw.randint(1, 2), "seed": draw.getrandbits(30), "verbose": 0}
    return sweep(folder, trainable, space, metric="error", mode="min", **settings)


def population(folder, draw):
    def trainable(config):
        saved = saved_in(tune.get_checkpoint())
        reward = saved.get("reward", 0)
        for step in range(saved.get("step", 0) + 1, 5):
            reward += config["lr"] * (1 - config["lr"])
            report_saved({"reward": reward, "step": step})

    space = {"lr": tune.uniform(0.05, 0.9)}
    scheduler = schedulers.PopulationBasedTraining(
        "training_iteration", perturbation_interval=2, hyperparam_mutations=space
    )
    settings = {"num_samples": 4, "seed": draw.getrandbits(30), "verbose": 0}
    return sweep(folder, trainable, space, metric="reward", mode="max", scheduler=scheduler, **settings)


def with_a_failure(folder, draw):
    """One trial diverges, and another needs its retry."""
    space, flaw = problem(draw)

    def trainable(config):
        number = int(tune.get_context().get_trial_id().rpartition("_")[2])
        if not tune.get_checkpoint():
            report_saved({"loss": 1 + flaw(config)})
            if number == 1:
                raise ConnectionError("reset by peer")
        report_saved({"loss": math.nan if number == 2 else flaw(config)})

    return sweep(
        folder,
        trainable,
        space,
        metric="loss",
        mode="min",
        num_samples=draw.randint(5, 12),
        seed=draw.getrandbits(30),
        failure_config=tune.FailureConfig(max_failures=1),
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        verbose=0,
    )


def training(folder, draw):
    epochs, save_every = draw.randint(3, 12), draw.randint(1, 3)

    def loop():
        for epoch in range(epochs):
            if epoch % save_every:
                train.report({"loss": 1 / (1 + epoch)})
            else:
                report_saved({"loss": 1 / (1 + epoch)}, train.report)

    kept = train.CheckpointConfig(num_to_keep=draw.choice([None, 1, 2]))
    return fit(str(folder), loop, workers=draw.randint(1, 2), checkpoint_config=kept)


SHAPES = (
    *(one_step, stopped_early, training, one_step, stopped_early, grid, guided, one_step, stopped_early),
    *(population, one_step, stopped_early, with_a_failure, without_a_metric),
)


def alarms(folder, seeds):
    trialhead.init(num_cpus=2, num_gpus=0)
    runs = {seed: SHAPES[seed % len(SHAPES)](folder / str(seed), random.Random(seed)) for seed in seeds}
    return {seed: found for seed, run in runs.items() if (found := problems(run.why()))}


def test_at_most_2_of_100_healthy_runs_get_a_warning(tmp_path):
    warned = alarms(tmp_path, range(100))
    assert len(warned) <= 2, warned

"""What `tune.Confirm` does for a random search on noisy problems whose true losses are known.

Both sides get the same number of runs. Sweeps are drawn in this process, and the product's own ranking and
verdict decide them. With `--real`, each is a whole `Tuner.fit()` instead, which takes seconds.
"""

import argparse
import math
import random
import tempfile
from collections.abc import Callable
from statistics import fmean, stdev
from typing import NamedTuple

from trialhead import tune
from trialhead._core.confirmation import Outcome, judge
from trialhead._core.score import Entry, ranked
from trialhead._model.specs import Objective, RunSpec

LOSS = Objective("loss", "min")
BEST = 0.1  # The least true loss of every problem.


def bowl(x, y):
    return BEST + (x - 0.3) ** 2 / 2 + (y - 0.6) ** 2 / 2


class Problem(NamedTuple):
    truth: Callable  # The mean loss of a config.
    run: Callable  # Takes that, the config and a generator, and gives one run's loss.


def normal(deviation):
    return lambda loss, x, y, rng: rng.gauss(loss, deviation)


PROBLEMS = {
    "Little noise": Problem(bowl, normal(0.002)),
    "Much noise": Problem(bowl, normal(0.02)),
    "All configs equal": Problem(lambda x, y: BEST, normal(0.02)),
    "Worse configs are noisier": Problem(
        bowl, lambda loss, x, y, rng: rng.gauss(loss, 0.01 + (loss - BEST) / 2)
    ),
    "Errors among 200 samples": Problem(
        bowl, lambda loss, x, y, rng: sum(rng.random() < loss for _ in range(200)) / 200
    ),
    "Skewed noise": Problem(bowl, lambda loss, x, y, rng: loss + 0.02 * (rng.expovariate(1) - 1)),
    "One run in ten goes badly": Problem(
        bowl, lambda loss, x, y, rng: rng.gauss(loss, 0.005) + 0.1 * ((rng.random() < 0.1) - 0.1)
    ),
}


class Answer(NamedTuple):
    true: float
    reported: float
    low: float | None = None
    high: float | None = None


def drawn(problem, samples, confirm, seed):
    rng = random.Random(seed)
    configs = [(rng.random(), rng.random()) for _ in range(samples)]

    def run(number):
        return problem.run(problem.truth(*configs[number]), *configs[number], rng)

    entries = [Entry(str(n), n, "TERMINATED", None, LOSS.signed(run(n))) for n in range(samples)]
    leaders = ranked(RunSpec(LOSS), entries)
    if confirm is None:
        return Answer(problem.truth(*configs[int(leaders[0].job)]), LOSS.signed(leaders[0].mean))
    reruns = {
        it.job: [Outcome(it.job, run(int(it.job))) for _ in range(confirm.seeds)]
        for it in leaders[: confirm.top]
    }
    winner = judge(reruns, LOSS)[0]
    return Answer(problem.truth(*configs[int(winner.trial)]), winner.mean, winner.low, winner.high)


def fitted(problem, samples, confirm, seed):
    def trainable(config):
        x, y = config["x"], config["y"]
        rng = random.Random(f"{x}/{random.random()}")  # Configs share no noise, which is the harder case.
        return {"loss": problem.run(problem.truth(x, y), x, y, rng)}

    with tempfile.TemporaryDirectory() as folder:
        results = tune.Tuner(
            trainable,
            param_space={"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)},
            tune_config=tune.TuneConfig("min", "loss", num_samples=samples, seed=seed, confirm=confirm),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        best = results.get_best_result()
        figures = results.confirmed.loc[0, ["mean", "low", "high"]] if confirm else [best.metrics["loss"]]
        return Answer(problem.truth(**best.config), *figures)


def thousandths(values):
    """The mean and its standard error."""
    return f"{1000 * fmean(values):.1f} ± {1000 * stdev(values) / math.sqrt(len(values)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=2000, help="For each problem and side.")
    parser.add_argument(
        "--budget", type=int, default=60, help="Runs in a sweep, those that confirm included."
    )
    parser.add_argument("--top", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--problem", choices=PROBLEMS, action="append")
    parser.add_argument("--real", action="store_true")
    args = parser.parse_args()
    sweep, confirm = fitted if args.real else drawn, tune.Confirm(args.top, args.seeds)
    print("Bias and regret are in thousandths.")
    print("| Problem | Bias without | Bias with | Interval holds | Regret without | Regret with |")
    print("|---|---|---|---|---|---|")
    for name in args.problem or PROBLEMS:
        plain, confirmed = (
            [sweep(PROBLEMS[name], samples, setting, seed) for seed in range(args.sweeps)]
            for samples, setting in ((args.budget, None), (args.budget - args.top * args.seeds, confirm))
        )
        cells = [
            *(thousandths([it.reported - it.true for it in side]) for side in (plain, confirmed)),
            f"{fmean(it.low is not None and it.low <= it.true <= it.high for it in confirmed):.1%}",
            *(thousandths([it.true - BEST for it in side]) for side in (plain, confirmed)),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

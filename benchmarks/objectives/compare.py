"""The hypervolume that `search_alg="auto"` and Optuna's samplers reach with the same number of trials.

    OMP_NUM_THREADS=1 python benchmarks/objectives/compare.py --cache /tmp/objectives

It needs optuna, torch and moocore. GPSampler takes minutes, so `--cache` keeps the rivals' trials.
"""

import argparse
import functools
import time
from pathlib import Path

import moocore
import numpy as np
from problems import PROBLEMS

MARGINS = (0.1, 1.0)  # How far the reference point lies beyond the true front, as a share of its extent.


def auto(size, count, seed):
    from trialhead import tune

    names = [f"f{it}" for it in range(count)]
    searcher = tune.create_searcher("auto", metric=names, mode=["min"] * count, seed=seed)
    searcher.set_search_properties(None, None, {f"x{it}": tune.uniform(0, 1) for it in range(size)})
    while True:
        losses = yield list(searcher.suggest("trial").values())
        searcher.on_trial_complete("trial", dict(zip(names, losses, strict=True)))


def optuna_with(sampler, size, count, seed, **settings):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    made = getattr(optuna.samplers, sampler)(seed=seed, **settings)
    study = optuna.create_study(directions=["minimize"] * count, sampler=made)
    while True:
        trial = study.ask()
        study.tell(trial, (yield [trial.suggest_float(f"x{it}", 0, 1) for it in range(size)]))


CONTENDERS = {
    "auto": auto,
    "GPSampler": functools.partial(optuna_with, "GPSampler"),
    "TPE": functools.partial(optuna_with, "TPESampler"),
    # With their default population of 50, a short search would be purely random.
    "NSGA-II": functools.partial(optuna_with, "NSGAIISampler", population_size=10),
    "NSGA-III": functools.partial(optuna_with, "NSGAIIISampler", population_size=10),
    "random": functools.partial(optuna_with, "RandomSampler"),
}


def run(contender, name, seed, trials, cache):
    """A row for each trial: its losses, and the seconds of CPU that it took to choose."""
    path = cache and contender != "auto" and cache / f"{contender} {name} {seed} {trials}.npy"
    if path and path.exists():
        return np.load(path)
    problem, rows, losses = PROBLEMS[name], [], None
    evaluate = problem.shifted(seed)
    search = CONTENDERS[contender](problem.size, evaluate(np.zeros((1, problem.size))).shape[1], seed)
    for _ in range(trials):
        start = time.thread_time()
        point = search.send(losses)
        seconds = time.thread_time() - start
        losses = evaluate(np.array([point]))[0].tolist()
        rows.append([*losses, seconds])
    if path:
        np.save(path, rows)
    return np.array(rows)


def shares(front, found):
    """Of the true front's hypervolume, for each margin."""
    references = (front.max(axis=0) + margin * np.ptp(front, axis=0) for margin in MARGINS)
    return [moocore.hypervolume(found, ref=it) / moocore.hypervolume(front, ref=it) for it in references]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    fronts = [PROBLEMS[name].front() for name in options.problems]
    scores = np.empty((options.seeds, len(fronts), len(options.contenders), len(MARGINS)))
    seconds = {contender: [] for contender in options.contenders}
    for seed, problem, column in np.ndindex(scores.shape[:3]):
        contender = options.contenders[column]
        rows = run(contender, options.problems[problem], seed, options.trials, options.cache)
        scores[seed, problem, column] = shares(fronts[problem], rows[:, :-1])
        seconds[contender] += list(rows[10:, -1])

    def show(label, cells):
        print(f"{label:<26}" + "".join(f"{cell:>16}" for cell in cells))

    def summary(by_seed):
        errors = by_seed.std(axis=0, ddof=1) / np.sqrt(len(by_seed))
        return map("{:.3f} ± {:.3f}".format, by_seed.mean(axis=0), errors)

    for at, margin in enumerate(MARGINS):
        show(f"\nmargin {margin}", options.contenders)
        for problem, name in enumerate(options.problems):
            show(name + " (held out)" * PROBLEMS[name].held_out, summary(scores[:, problem, :, at]))
        show("mean", summary(scores[..., at].mean(axis=1)))
    for label, level in (("ms a trial, median", 50), ("ms a trial, 99%", 99)):
        show(label, (f"{1000 * np.percentile(it, level):.1f}" for it in seconds.values()))


if __name__ == "__main__":
    main()

"""Drives searchers as a sweep does, and lists the built-in ones."""

import copy
import importlib.util
import math

from trialhead.tune.search import ConcurrencyLimiter, Repeater, create_searcher
from trialhead.tune.search._resolve import merge_suggestion
from trialhead.tune.search.sample import (
    choice,
    lograndint,
    loguniform,
    qloguniform,
    qrandint,
    quniform,
    uniform,
)

SPACE = {
    "x": uniform(0, 1),
    "opt": {"lr": loguniform(1e-4, 1), "name": choice(["sgd", "adam"]), "fixed": 7},
    "sizes": [lograndint(1, 65), qrandint(0, 10, 5)],
    "drop": quniform(0.1, 0.5, 0.1),
    "decay": qloguniform(0.001, 0.1, 0.001),
    "shape": choice([(1, 2), [3], math.sqrt]),
}


def optuna_with(sampler, **settings):
    import optuna

    return create_searcher("optuna", sampler=getattr(optuna.samplers, sampler)(**settings))


# Each has a short warm-up, so that a few trials reach its model.
SEARCHERS = {
    "random": lambda **more: create_searcher("random", **more),
    "optuna": lambda **more: create_searcher("optuna", **more),
    "hyperopt": lambda **more: create_searcher("hyperopt", n_initial_points=5, **more),
    "nevergrad": lambda **more: create_searcher("nevergrad", **more),
    "ax": lambda **more: create_searcher("ax", **more),
    "auto": lambda **more: create_searcher("auto", **more),
    "bayesopt": lambda **more: create_searcher("bayesopt", random_state=None, **more),
    "bohb": lambda **more: create_searcher("bohb", **more),
    "limited": lambda **more: ConcurrencyLimiter(create_searcher("optuna", **more), 4),
    "repeated": lambda **more: Repeater(create_searcher("hyperopt", n_initial_points=2, **more), 2),
}
# HEBO needs a NumPy older than 1.25, so it joins in only where it is installed.
if importlib.util.find_spec("hebo"):
    SEARCHERS["hebo"] = lambda **more: create_searcher("hebo", rand_sample=5, **more)


def loss_of(config):
    return (config["x"] - 0.3) ** 2


def rebuilt(searcher):
    args, kwargs = searcher._constructed_with
    args = [rebuilt(each) if hasattr(each, "suggest") else each for each in args]
    return type(searcher)(*args, **kwargs)


class Sweep:
    """Keeps a record of the calls, so that they can be replayed on a new searcher."""

    def __init__(self, searcher, space=SPACE, seed=0, metric="loss", mode="min"):
        self.searcher, self.settings = searcher, (space, seed, metric, mode)
        self.took_space = searcher.set_search_properties(
            metric, mode, space, seed=seed, seeded=True, num_samples=-1
        )
        self.calls, self.configs = [], []

    def start(self):
        trial_id = f"t{len(self.configs)}"
        suggestion = self.searcher.suggest(trial_id)
        if not isinstance(suggestion, dict):
            return suggestion
        self.calls.append(("replay_suggestion", trial_id, copy.deepcopy(suggestion)))
        self.configs.append(merge_suggestion(self.settings[0], suggestion, trial_id)[0])
        return trial_id

    def tell(self, method, *args):
        self.calls.append((method, *args))
        getattr(self.searcher, method)(*args)

    def finish(self, trial_id, objective=loss_of):
        outcome = objective(self.configs[int(trial_id[1:])])
        result = (outcome if isinstance(outcome, dict) else {"loss": outcome}) | {"training_iteration": 1}
        self.tell("on_trial_result", trial_id, result)
        self.tell("on_trial_complete", trial_id, result, False)

    def run(self, count, objective=loss_of):
        for _ in range(count):
            self.finish(self.start(), objective)
        return self.configs

    def restored(self):
        twin = Sweep(rebuilt(self.searcher), *self.settings)
        twin.configs = list(self.configs)
        for call in self.calls:
            twin.tell(*call)
        return twin

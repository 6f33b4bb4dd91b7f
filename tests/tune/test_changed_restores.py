"""A restore that is handed other resources or another space."""

from fractions import Fraction

import pytest

from tests.support.sweeps import sweep
from trialhead import tune


def granted(config):
    return {"cpus": tune.get_context().get_trial_resources().required_resources["CPU"]}


def failing(config):
    raise RuntimeError("not yet")


def findings(results):
    return {it.code: it for it in results.why()}


def test_new_resources_reach_every_trial_at_every_restore(tmp_path):
    sweep(tmp_path, tune.with_resources(lambda c: failing(c), {"cpu": 2}), num_samples=3)
    once = tune.with_resources(lambda c: failing(c), {"cpu": 1})
    tune.Tuner.restore(tmp_path / "run", once, resume_errored=True).fit()
    twice = tune.with_resources(lambda c: granted(c), {"cpu": 0.5})
    results = tune.Tuner.restore(tmp_path / "run", twice, resume_errored=True, num_samples=4).fit()
    assert [result.metrics["cpus"] for result in results] == [0.5] * 4


def test_further_trials_keep_the_resources_if_the_restored_trainable_names_none(tmp_path):
    sweep(tmp_path, tune.with_resources(lambda c: granted(c), {"cpu": 2}))
    results = tune.Tuner.restore(tmp_path / "run", granted, num_samples=3).fit()
    assert [result.metrics["cpus"] for result in results] == [2] * 3


def test_resources_that_depended_on_the_config_must_be_given_again(tmp_path):
    by_config = tune.with_resources(lambda c: granted(c), lambda config: {"cpu": config["n"]})
    sweep(tmp_path, by_config, {"n": tune.grid_search([1, 2])})
    with pytest.raises(ValueError, match="with_resources again"):
        tune.Tuner.restore(tmp_path / "run", granted, num_samples=2).fit()


def test_a_new_space_is_named_and_never_relabels_a_trial(tmp_path):
    def restore(space, **options):
        return tune.Tuner.restore(tmp_path / "run", granted, param_space=space, **options).fit()

    old = {"lr": tune.uniform(0, 1), "epochs": 1, "ratio": Fraction(1, 2), "make": lambda: 1}
    new = {**old, "lr": tune.uniform(5, 6), "ratio": Fraction(1, 3), "make": lambda: 1}
    sweep(tmp_path, granted, old, num_samples=2)
    assert not [code for code in findings(restore(old)) if code.startswith("space")]

    unused = restore(new)
    assert findings(unused)["space-unused"].facts["keys"] == ["lr", "ratio"]
    assert [result.config["ratio"] for result in unused] == [Fraction(1, 2)] * 2

    used = restore(new, num_samples=3)
    assert findings(used)["space-changed"].facts["keys"] == ["lr", "ratio"]
    assert [(int(it.config["lr"]), it.config["ratio"].denominator) for it in used] == [(0, 2), (0, 2), (5, 3)]


def test_a_grid_may_grow_only_where_no_point_is_skipped(tmp_path):
    def grid(a, b):
        return {"a": tune.grid_search(a), "b": tune.grid_search(b)}

    sweep(tmp_path, granted, grid([1, 2], [3, 4]))
    with pytest.raises(ValueError, match="skip some points"):
        tune.Tuner.restore(tmp_path / "run", granted, param_space=grid([1, 2, 9], [3, 4])).fit()
    results = tune.Tuner.restore(tmp_path / "run", granted, param_space=grid([1, 2], [3, 4, 9])).fit()
    assert sorted((it.config["a"], it.config["b"]) for it in results) == [
        (a, b) for a in (1, 2) for b in (3, 4, 9)
    ]

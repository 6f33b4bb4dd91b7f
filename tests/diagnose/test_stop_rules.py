"""Stop rules that end trials at once, and stop keys that never come."""

import pytest

from tests.diagnose.reading import codes, pasted, says, the
from tests.support.sweeps import sweep
from trialhead import tune
from trialhead.tune.stopper import MaximumIterationStopper


def falling(config):
    for step in range(1, 9):
        late = {"val_loss": 1 / step} if step % 2 == 0 else {}
        tune.report({"epoch": step, "loss": 1 / step, "parts": {"main": 1 / step}, "acc": step / 8, **late})


def lengths(results):
    return [result.metrics["training_iteration"] for result in results]


@pytest.mark.parametrize(("key", "first"), [("loss", 1), ("parts/main", 1), ("val_loss", 2)])
def test_a_limit_meant_as_a_floor_is_found_and_its_fix_works(tmp_path, key, first):
    results = sweep(tmp_path, falling, num_samples=2, stop={key: 0.25})
    finding = the(results.why(), "stopped-at-once")
    says(finding, f"both trials at the first report of {key}", "at least")
    assert lengths(results) == [first] * 2

    assert lengths(sweep(tmp_path, falling, name="mended", **pasted(finding, RunConfig=dict))) == [4]


def test_a_function_that_stops_every_trial_at_once_is_found(tmp_path):
    results = sweep(tmp_path, falling, num_samples=2, stop=lambda trial_id, result: result["loss"] > 0.25)
    says(the(results.why(), "stopped-at-once"), "FunctionStopper", "both trials")


@pytest.mark.parametrize(
    "stop",
    [
        {"training_iteration": 1},
        {"epoch": 1},
        {"acc": 0.5, "training_iteration": 50, "val_loss": 9},
        MaximumIterationStopper(1),
    ],
)
def test_a_rule_that_does_what_it_says_gets_no_finding(tmp_path, stop):
    assert not {"stopped-at-once", "stop-key-missing"} & codes(sweep(tmp_path, falling, stop=stop).why())


@pytest.mark.parametrize("key", ["late", "acc2"])
def test_a_key_that_only_later_trials_reach_is_not_doubted(tmp_path, capfd, key):
    def objective(config):
        tune.report({"acc": config["acc"]})
        tune.report({"acc": config["acc"], key: 0})

    space, stop = {"acc": tune.grid_search([1, 0, 0, 0])}, {"acc": 0.9, key: 1, "training_iteration": 50}
    results = sweep(tmp_path, objective, space, stop=stop, max_concurrent_trials=1)

    assert "stop-key-missing" not in codes(results.why()) and "stop has '" not in capfd.readouterr().err


def test_a_key_that_never_comes_is_named_with_the_nearest(tmp_path):
    results = sweep(tmp_path, falling, num_samples=2, stop={"training_iterations": 3})
    says(the(results.why(), "stop-key-missing"), "'training_iterations'", "'training_iteration'")

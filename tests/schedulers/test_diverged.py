"""NaN and infinity of either sign rank last in every scheduler."""

import math

import pytest

from tests.schedulers.harness import FakeRun
from tests.schedulers.test_population import SAVED, pb2, pbt, population
from trialhead.tune.schedulers import create_scheduler

every_bad_score = pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])


def clones(run):
    return [action for action in run.actions if "clone" in action]


@every_bad_score
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("asha", {"max_t": 9}),
        ("promotion_asha", {"max_t": 9}),
        ("hb_bohb", {"max_t": 9}),
        ("median_stopping_rule", {"time_attr": "training_iteration", "grace_period": 1}),
        ("auto", {}),
    ],
)
def test_the_best_number_runs_to_the_end_and_a_diverged_trial_does_not(name, settings, mode, bad):
    run = FakeRun(create_scheduler(name, **settings), mode=mode)
    scores = [9, 1, 2, 3, 4, 5, bad, bad, 10]
    trials = [run.add() for _ in scores]
    run.drive(lambda trial, _: scores[trial.index] * (1 if mode == "max" else -1), steps=9, workers=9)
    assert trials[-1].iteration == 9
    assert trials[6].iteration < 9 and trials[7].iteration < 9


@every_bad_score
@pytest.mark.parametrize("make", [pbt, lambda **more: pb2({"lr": [0, 9]}, **more)], ids=["pbt", "pb2"])
def test_a_population_replaces_all_that_diverged_and_spares_the_sound(make, bad):
    run, trials = population(make(synch=True), 4)
    for trial, score in zip(trials, [bad, 1, bad, 2], strict=True):
        run.report(trial, score)
    assert clones(run) == ["clone t3 into t0", "clone t3 into t2"]
    assert f"its score was {'NaN' if bad != bad else bad}" in trials[0].reason.message


@every_bad_score
def test_a_diverged_trial_is_replaced_at_its_own_turn(bad):
    run, (sound, diverged) = population(pbt(), 2)
    run.report(sound, 0, **SAVED)
    assert run.report(diverged, bad, **SAVED) == "NOOP"
    assert clones(run) == ["clone t0 into t1"]


@every_bad_score
def test_a_leader_that_has_diverged_since_its_turn_is_no_donor(bad):
    run, (leader, second, third, last) = population(pbt(perturbation_interval=2, quantile_fraction=0.5), 4)
    for trial, score in [(third, 1), (second, 2), (leader, 3)]:
        run.report(trial, score, at=2, **SAVED)
    run.report(leader, bad, **SAVED)
    run.report(last, 0, at=2)
    assert clones(run) in (["clone t1 into t3"], ["clone t2 into t3"])
    assert run.report(leader, bad) == "NOOP"


def test_nothing_is_cloned_once_all_have_diverged():
    run, trials = population(pbt(synch=True), 4)
    for trial in trials:
        run.report(trial, math.nan)
    assert not clones(run)
    assert run.choose() is trials[0]


def test_pb2_learns_which_values_diverge():
    run = FakeRun(pb2({"lr": [0.0, 10.0]}, synch=True))
    trials, chosen = [run.add({"lr": lr}) for lr in (0.5, 1.0, 2.0, 3.0)], []
    for _ in range(25):
        chosen.append(max(trial.config["lr"] for trial in trials))
        for trial in trials:
            lr = trial.config["lr"]
            run.report(trial, math.nan if lr > 5 else trial.iteration * (10 - abs(lr - 3)))
    assert sum(lr > 5 for lr in chosen) <= 10

import json
import math
import random
from collections import Counter

import pytest

from tests.schedulers.harness import FakeRun
from trialhead._model.errors import TuneError
from trialhead.tune.schedulers import PB2, PopulationBasedTraining, PopulationBasedTrainingReplay
from trialhead.tune.search.sample import (
    choice,
    grid_search,
    qrandint,
    quniform,
    randint,
    sample_from,
    uniform,
)

SAVED = {"checkpoint_dir_name": "checkpoint_000000"}


def pbt(**settings):
    defaults = {"perturbation_interval": 1, "hyperparam_mutations": {"lr": uniform(0, 1)}}
    return PopulationBasedTraining("training_iteration", **{**defaults, **settings})


def doubling_pbt(**settings):
    return pbt(resample_probability=0, perturbation_factors=(2,), **settings)


def population(scheduler, size, **options):
    run = FakeRun(scheduler, **options)
    trials = run.start(size)
    for trial in trials:
        trial.config = {"lr": trial.index + 1.0}
    return run, trials


def test_the_best_saves_and_the_worst_goes_on_from_it_with_a_mutated_config():
    run, (middle, best, worst) = population(doubling_pbt(perturbation_interval=2), 3)
    assert run.report(worst, -9) == "CONTINUE"
    assert run.report(middle, 5, at=2) == run.report(best, 9, at=3) == "CONTINUE"
    assert run.report(worst, 1) == "NOOP"
    assert run.actions == ["save t1", "clone t1 into t2"]
    assert (worst.config, best.config) == ({"lr": 4.0}, {"lr": 2.0})
    # Its next turn is an interval after the donor's.
    assert [run.report(worst, 0) for _ in range(2)] == ["CONTINUE", "NOOP"]


def test_nothing_happens_during_the_burn_in():
    run, (best, worst) = population(pbt(burn_in_period=3), 2)
    decisions = [(run.report(best, 9, **SAVED), run.report(worst, 0))[1] for _ in range(3)]
    assert decisions == ["CONTINUE", "CONTINUE", "NOOP"]


def test_a_donor_without_a_checkpoint_is_skipped():
    run, (best, worst) = population(pbt(), 2)
    run.report(best, 9)  # Alone it is in neither tail, and so has not saved.
    assert run.report(worst, 0) == "CONTINUE"
    run.report(best, 9)
    run.can_clone = lambda donor: False
    assert run.report(worst, 0) == "CONTINUE"
    assert run.actions == ["save t0"]
    assert not run.files


def test_a_trial_makes_room_at_its_turn_and_the_least_trained_goes_next():
    run = FakeRun(pbt(quantile_fraction=0))
    first, second = run.add(), run.add()
    assert run.report(first, 0, at=2) == "PAUSE"
    assert run.choose() is second
    assert run.report(second, 0) == "PAUSE"
    assert run.choose() is second


@pytest.mark.parametrize(
    ("size", "fraction", "replaced"), [(1, 0.5, 0), (3, 0.5, 1), (5, 0.25, 2), (8, 0.25, 2)]
)
def test_a_synchronous_population_is_ranked_once_when_all_are_there(size, fraction, replaced):
    run, trials = population(doubling_pbt(synch=True, quantile_fraction=fraction), size)
    for trial in trials:
        assert run.choose() is None
        run.report(trial, trial.index)
    changed = [trial for trial in trials if trial.config["lr"] != trial.index + 1]
    assert changed == trials[:replaced]
    assert all(trial.config["lr"] / 2 > size - replaced for trial in changed)
    assert run.choose() is trials[0]


def test_a_synchronous_population_does_not_wait_for_a_failed_trial():
    run, (middle, worst, best, failing) = population(pbt(synch=True), 4)
    for trial, score in [(middle, 0.5), (worst, 0), (best, 1)]:
        run.report(trial, score)
    run.fail(failing)
    assert [action for action in run.actions if "clone" in action] == ["clone t2 into t1"]
    assert run.choose() is middle


def mutants(config, mutations, **settings):
    found = []
    for seed in range(200):
        run = FakeRun(pbt(hyperparam_mutations=mutations, **settings), seed=seed)
        best, worst = run.start(2, config)
        run.report(best, 1, **SAVED)
        run.report(worst, 0)
        assert best.config == config
        found.append(worst.config)
    return found


@pytest.mark.parametrize(
    ("value", "mutation", "outcomes"),
    [
        (20, [10, 20, 30, 40], {10, 30}),
        (10, [10, 20, 30, 40], {10, 20}),
        (25, [10, 20, 30], {10, 20, 30}),
        (1.0, uniform(0, 1), {0.8, 1.2}),
        (9, lambda: 100, {7, 11}),
        (1, lambda: 100, {1, 2}),
        (-1, lambda: 100, {-1, -2}),
        (0, lambda: 100, {100}),
        (1, randint(1, 9), {1, 2}),
        (2, randint(1, 9), {1, 3}),
        (8, randint(1, 9), {6, 8}),
        (4.0, randint(1, 9), {3, 5}),
        (32, qrandint(16, 128, 16), {16, 48}),
        (0.2, quniform(0, 1, 0.1), {0.1, 0.3}),
        (1, uniform(0, 2), {0.8, 1.2}),
        (1, lambda: 0.5, {0.8, 1.2}),
        (0, uniform(0.25, 0.25), {0.25}),
        (0.0, lambda: 0.5, {0.5}),
        (32, choice([64, 16, 128, 32]), {16, 64}),
        ("sgd", choice(["adam", "sgd", "lion", "muon"]), {"adam", "lion"}),
    ],
)
def test_lists_step_to_a_neighbour_and_numbers_are_multiplied(value, mutation, outcomes):
    found = mutants({"a": {"b": value, "fixed": 1}}, {"a": {"b": mutation}}, resample_probability=0)
    assert {repr(config["a"]["b"]) for config in found} == set(map(repr, outcomes))
    assert {config["a"]["fixed"] for config in found} == {1}


def test_values_are_redrawn_at_the_given_rate_and_the_custom_function_runs_last():
    found = mutants({"x": 1.0}, {"x": lambda: 50.0}, custom_explore_fn=lambda config: {"x": -config["x"]})
    assert Counter(config["x"] for config in found)[-50] / len(found) == pytest.approx(0.25, abs=0.08)


def test_absent_keys_are_drawn_from_the_seed_and_leave_the_global_generator_alone():
    def first_config(seed):
        mutations = {"lr": uniform(0, 1), "net": {"drop": random.random}, "given": [1]}
        return FakeRun(pbt(hyperparam_mutations=mutations), seed=seed).add({"given": 7}).config

    state = random.getstate()
    assert first_config(1) == first_config(1)
    assert first_config(1)["net"] != first_config(2)["net"]
    assert first_config(1)["given"] == 7
    assert random.getstate() == state


def test_a_missing_metric_raises_unless_told_otherwise():
    run = FakeRun(pbt())
    with pytest.raises(RuntimeError, match=r"needs 'score'.*require_attrs=False"):
        run.report(run.add(), None)
    run = FakeRun(pbt(require_attrs=False))
    with pytest.warns(UserWarning, match="needs 'score'"):
        assert run.report(run.add(), None) == "CONTINUE"


@pytest.mark.parametrize(
    ("mutations", "error", "text"),
    [
        (None, TuneError, "nothing to mutate"),
        ({"a": {"b": sample_from(lambda: 1)}}, ValueError, r"\['a'\]\['b'\] is a sample_from"),
        ({"a": grid_search([1])}, ValueError, "is a grid_search"),
        ({"a": []}, ValueError, "is empty"),
        ({"a": 0.1}, TypeError, r"\['a'\] is 0.1"),
    ],
)
def test_bad_mutations_are_refused(mutations, error, text):
    with pytest.raises(error, match=text):
        pbt(hyperparam_mutations=mutations)


def test_a_searcher_is_refused():
    with pytest.raises(ValueError, match="Leave search_alg out"):
        FakeRun(pbt(), searcher=object()).add()


def test_the_policy_file_follows_the_weights_and_replays_on_one_trial(tmp_path):
    run, (first, second) = population(doubling_pbt(), 2)
    run.report(first, 1, **SAVED)
    run.report(second, 0)  # Becomes a copy of the first at iteration 1, with lr 2.
    run.report(second, 5, at=3, **SAVED)
    run.report(first, 2)  # Becomes a copy of the second at iteration 3, with lr 4.
    expected = [["tag1", "tag0", 1, 1, {"lr": 1}, {"lr": 2}], ["tag0", "tag1", 2, 3, {"lr": 2}, {"lr": 4}]]
    for name in ("pbt_global.txt", "pbt_policy_t0.txt"):
        assert [json.loads(line) for line in run.files[name].splitlines()] == expected

    policy = tmp_path / "policy.txt"
    policy.write_bytes(run.files["pbt_policy_t0.txt"].replace("\n", "\r\n").encode("utf-8-sig"))
    replay = FakeRun(PopulationBasedTrainingReplay(policy))
    trial, used = replay.add(), []
    for _ in range(5):
        used.append(trial.config["lr"])
        replay.report(trial, 0)
        replay.restore()
    assert used == [1, 2, 2, 4, 4]
    assert replay.actions.count("clone t0 into t0") == 2
    with pytest.raises(ValueError, match="num_samples=1"):
        replay.add()


def test_a_missing_or_damaged_policy_file_is_named(tmp_path):
    with pytest.raises(ValueError, match="There is no policy file"):
        PopulationBasedTrainingReplay(tmp_path / "policy.txt")
    (tmp_path / "policy.txt").write_text('["a", "b", 1, 1, {}, {}]\n["a", "b", 1')
    with pytest.raises(ValueError, match="Line 2 of"):
        PopulationBasedTrainingReplay(tmp_path / "policy.txt")


def pb2(bounds, **settings):
    return PB2("training_iteration", perturbation_interval=1, hyperparam_bounds=bounds, **settings)


def test_pb2_copies_the_config_of_a_donor_without_history():
    run, (best, worst) = population(pb2({"lr": [0, 9]}), 2)
    run.report(best, 1, **SAVED)
    run.report(worst, 0)
    assert worst.config == best.config == {"lr": 1.0}


@pytest.mark.parametrize("mode", ["max", "min"])
def test_pb2_finds_the_values_that_raise_the_score_fastest(mode):
    run = FakeRun(pb2({"opt": {"lr": [0, 10]}, "layers": [1, 4]}, synch=True), mode=mode)
    trials = [run.add({"opt": {"lr": lr}, "layers": 2}) for lr in (0.0, 1.0, 2.0, 3.0)]
    totals = dict.fromkeys(trials, 0.0)
    for _ in range(14):
        for trial in trials:
            totals[trial] += 50 - (trial.config["opt"]["lr"] - 7) ** 2
            run.report(trial, totals[trial] * (1 if mode == "max" else -1))
        _, donor, _, clone = run.actions[-1].split()
        totals[trials[int(clone[1])]] = totals[trials[int(donor[1])]]
        assert all(0 <= trial.config["opt"]["lr"] <= 10 for trial in trials)
        assert all(repr(trial.config["layers"]) in "1234" for trial in trials)
    assert max(trials, key=totals.get).config["opt"]["lr"] == pytest.approx(7, abs=1)


@pytest.mark.parametrize(
    ("bounds", "starts", "kind"),
    [
        ([0, 0.5], [0, 0], float),
        ([0, 1], [1, 1], float),
        ([1.0, 3.0], [1, 1], float),
        ([0, 5], [0.5, 0], float),
        ([1, 5], [1, 1], int),
    ],
)
def test_pb2_keeps_a_key_whole_only_if_its_bounds_and_starts_are(bounds, starts, kind):
    run = FakeRun(pb2({"x": bounds}, synch=True))
    trials, seen = [run.add({"x": start}) for start in starts], set()
    for turn in range(6):
        for trial in trials:
            run.report(trial, turn * trial.config["x"] + trial.index)
        seen |= {trial.config["x"] for trial in trials}
    assert all(bounds[0] <= value <= bounds[1] for value in seen)
    assert {type(value) for value in seen - set(starts)} == {kind}


@pytest.mark.parametrize("bounds", [[2, 1], [1], uniform(0, 1), [0, math.inf], ["a", "b"]])
def test_pb2_refuses_bad_bounds(bounds):
    with pytest.raises(ValueError, match=r"hyperparam_bounds\['lr'\] is .*\[low, high\]"):
        pb2({"lr": bounds})

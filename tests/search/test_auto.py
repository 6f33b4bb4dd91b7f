import copy
import math
import random
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialhead.tune.search import create_searcher
from trialhead.tune.search import sample as s

PLANE = {"x": s.uniform(-5, 5), "y": s.uniform(-5, 5)}
MODELS = {
    "lr": s.loguniform(1e-6, 1),
    "model": s.choice(
        [
            {"kind": "linear", "l2": s.uniform(0, 1)},
            {"kind": "tree", "depth": s.randint(1, 12), "split": s.choice(["gini", "entropy"])},
            "constant",
        ]
    ),
}


def bowl(config):
    return (config["x"] - 1) ** 2 + (config["y"] + 2) ** 2


def model_loss(config):
    model, loss = config["model"], (math.log10(config["lr"]) + 4) ** 2
    if model == "constant":
        return loss + 9
    if model["kind"] == "linear":
        return loss + 4 + model["l2"]
    return loss + abs(model["depth"] - 8) + (model["split"] == "gini")


def started(space, mode="min", seed=0, **options):
    searcher = create_searcher("auto", **options)
    assert searcher.set_search_properties("loss", mode, space, seed=seed, seeded=True, num_samples=100)
    return searcher


def run(searcher, loss, trials, first=0):
    """One trial at a time. A loss of None is a crash."""
    configs = []
    for number in range(first, first + trials):
        configs.append(searcher.suggest(str(number)))
        value = loss(configs[-1])
        searcher.on_trial_complete(str(number), None if value is None else {"loss": value}, value is None)
    return configs


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_it_finds_an_optimum_that_random_search_would_need_thousands_of_trials_for(mode, sign):
    assert min(map(bowl, run(started(PLANE, mode), lambda config: sign * bowl(config), 30))) < 1e-3


def test_it_finds_the_best_branch_of_a_conditional_space_and_tunes_inside_it():
    best = min(run(started(MODELS), model_loss, 50), key=model_loss)
    assert best["model"] == {"kind": "tree", "depth": 8, "split": "entropy"}
    assert best["lr"] == pytest.approx(1e-4, rel=0.5)


def test_a_few_enormous_losses_do_not_hide_the_optimum():
    configs = run(started(PLANE), lambda config: 1e300 if config["x"] < -2 else bowl(config), 40)
    assert min(map(bowl, configs)) < 0.05


@pytest.mark.parametrize("outcome", [None, math.nan, math.inf, -math.inf])
def test_it_leaves_a_region_where_trials_crash_or_diverge(outcome):
    configs = run(started(PLANE), lambda config: outcome if config["x"] < -1 else bowl(config), 30)
    assert sum(config["x"] < -1 for config in configs[10:]) <= 4  # Random search would put 8 there.


def test_with_noise_it_settles_near_the_true_optimum():
    noise = random.Random(0)
    configs = run(started(PLANE), lambda config: bowl(config) + noise.gauss(0, 2), 40)
    assert statistics.median(map(bowl, configs[20:])) < 3  # Over the whole space, the median is 17.


@pytest.mark.parametrize("loss", [None, 1.0])
def test_it_goes_on_exploring_when_every_trial_ends_alike(loss):
    assert len({config["x"] for config in run(started(PLANE), lambda _: loss, 25)}) > 15


def test_trials_that_start_together_go_to_different_places():
    searcher = started(PLANE)
    run(searcher, lambda config: math.sin(config["x"]) + math.sin(config["y"]), 10)
    points = [tuple(searcher.suggest(f"pending-{number}").values()) for number in range(4)]
    assert min(math.dist(a, b) for a in points for b in points if a is not b) > 0.1


def test_it_learns_from_trials_that_are_paused_and_never_complete():
    searcher, configs = started(PLANE), []
    for number in range(25):
        configs.append(searcher.suggest(str(number)))
        searcher.on_trial_result(str(number), {"loss": bowl(configs[-1])})
    assert min(map(bowl, configs)) < 0.01


def test_the_first_epoch_of_a_live_trial_is_not_compared_with_finished_trials():
    searcher = started(PLANE)
    for number in range(8):
        config = searcher.suggest(str(number))
        for handicap in (100, 10, 0):
            searcher.on_trial_result(str(number), {"loss": bowl(config) + handicap})
        searcher.on_trial_complete(str(number))
    config = searcher.suggest("live")
    unaware = copy.deepcopy(searcher)
    searcher.on_trial_result("live", {"loss": bowl(config) + 100})
    assert searcher.suggest("next") == pytest.approx(unaware.suggest("next"), abs=0.3)


@pytest.mark.parametrize("reports", [True, False])
def test_every_config_is_tried_once_before_any_is_tried_again(reports):
    space = {
        "a": s.grid_search([0.1, 0.01, 0.001]),
        "b": s.choice(["x", "x", {"n": s.randint(0, 2)}, s.qloguniform(0.5, 1.5, 0.5)]),
        "c": (s.choice([True, 1]), "fixed"),
    }
    searcher, size = started(space), 3 * (1 + 2 + 3) * 2
    if reports:
        configs = run(searcher, lambda config: config["a"], size + 5)
    else:
        configs = [searcher.suggest(str(number)) for number in range(size + 5)]
    assert len(set(map(repr, configs[:size]))) == size
    assert len(set(map(repr, configs[size:]))) == 5


def test_the_last_untried_values_are_found_even_where_random_draws_rarely_land():
    searcher = started({"n": s.lograndint(1, 301)})
    assert sorted(searcher.suggest(str(number))["n"] for number in range(300)) == list(range(1, 301))


def test_branches_that_overlap_do_not_cause_repeats():
    configs = run(started({"n": s.choice([s.randint(0, 6), s.randint(3, 9)])}), lambda c: c["n"], 9)
    assert sorted(config["n"] for config in configs) == list(range(9))


def test_functions_see_the_chosen_values():
    space = {
        "double": s.sample_from(lambda config: 2 * config["x"]),
        "either": s.choice([s.sample_from(lambda: "a"), s.sample_from(lambda: "b")]),
        **PLANE,
    }
    configs = run(started(space), bowl, 25)
    assert all(config["double"] == 2 * config["x"] for config in configs)
    assert {config["either"] for config in configs[10:]} == {"a", "b"}
    assert min(map(bowl, configs)) < 0.01


def test_a_space_of_nothing_but_functions_is_sampled():
    assert len({c["x"] for c in run(started({"x": s.sample_from(random.random)}), lambda c: c["x"], 8)}) == 8


DOMAINS = st.one_of(
    st.builds(lambda low, width: s.uniform(low, low + width), st.floats(-1e6, 1e6), st.floats(0, 1e6)),
    st.builds(lambda low, times: s.loguniform(low, low * times), st.floats(1e-30, 1), st.floats(1, 1e9)),
    st.builds(lambda low, width: s.randint(low, low + width), st.integers(-9, 9), st.integers(1, 2**70)),
    st.builds(lambda low, width: s.lograndint(low, low + width), st.integers(1, 9), st.integers(1, 99)),
    st.builds(lambda top, q: s.qrandint(0, top, q), st.integers(5, 50), st.integers(1, 5)),
    st.builds(lambda top, q: s.qlograndint(1, top, q), st.integers(5, 50), st.integers(1, 5)),
    st.builds(lambda steps: s.quniform(0, steps / 10, 0.1), st.integers(0, 30)),
    st.builds(s.qrandn, st.floats(-5, 5), st.floats(0.01, 5), st.just(0.5)),
    st.builds(s.randn, st.floats(-5, 5), st.floats(0.01, 5)),
    st.builds(s.choice, st.lists(st.sampled_from([None, 1, 2.5, 7, math.nan, "a", (1, 2), [3]]), min_size=1)),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(DOMAINS, min_size=1, max_size=3), st.lists(st.floats(), min_size=8, max_size=8))
def test_whatever_the_space_and_the_losses_each_value_is_one_that_its_domain_allows(domains, losses):
    searcher = started({"values": domains})
    for config in run(searcher, lambda _: losses.pop(), 8):
        for domain, value in zip(domains, config["values"], strict=True):
            assert domain.is_valid(value)
            assert isinstance(domain, s.Categorical) or repr(domain.nearest(value)) == repr(value)
    assert searcher.warmup() == (8, 5)


def test_the_upper_bound_of_a_range_is_left_out_even_when_higher_is_better():
    configs = run(started({"dropout": s.uniform(0, 1)}), lambda config: -config["dropout"], 12)
    assert 0.999 < max(config["dropout"] for config in configs) < 1


def test_a_replayed_searcher_goes_on_exactly_as_the_first_one_would():
    class Thing:
        def __init__(self, name):
            self.name = name

        def __repr__(self):
            return f"<{self.name} at {id(self):#x}>"

    space = {**MODELS, "thing": s.choice([Thing("a"), Thing("b")]), "luck": s.sample_from(random.random)}
    whole = run(started(space), model_loss, 46)
    for done in (3, 23, 42):
        restored = started(space)
        for number, config in enumerate(copy.deepcopy(whole[:done])):
            restored.replay_suggestion(str(number), config)
            restored.on_trial_complete(str(number), {"loss": model_loss(config)})
        assert run(restored, model_loss, 4, first=done) == whole[done : done + 4]


def test_it_still_closes_in_after_thousands_of_trials():
    searcher, rng = started(PLANE), random.Random(0)
    for number in range(3000):
        config = {name: domain.draw(rng) for name, domain in PLANE.items()}
        searcher.replay_suggestion(str(number), config)
        searcher.on_trial_complete(str(number), {"loss": bowl(config)})
    assert min(map(bowl, run(searcher, bowl, 6, first=3000))) < 1e-3


def test_its_own_seed_wins_over_the_runs():
    def first(run_seed, **options):
        searcher = create_searcher("auto", **options)
        searcher.set_search_properties("loss", "min", PLANE, seed=run_seed, seeded=True)
        return searcher.suggest("0")

    assert first(1) == first(1) != first(2)
    assert first(1, seed=5) == first(2, seed=5)


def test_starting_points_come_first_and_what_they_leave_out_is_drawn():
    with pytest.warns(UserWarning, match="'x' to 9"):
        searcher = started(PLANE, points_to_evaluate=[{"x": 1, "y": 2}, {"x": 9}])
    first, second, third = run(searcher, bowl, 3)
    assert first == {"x": 1, "y": 2}
    assert second["x"] == 9 and -5 <= second["y"] < 5
    assert -5 <= third["x"] < 5


def test_warmup_counts_results_and_not_suggestions():
    searcher = started(PLANE)
    searcher.suggest("pending")
    run(searcher, bowl, 2)
    assert searcher.warmup() == (2, 5)


def earlier_trials():
    grid = [{"x": x, "y": y} for x in (-4, -2, 0, 2, 4) for y in (-4, -1, 2, 4)]
    return [(config, {"loss": bowl(config)}) for config in grid]


def test_a_warm_start_skips_the_warm_up():
    searcher = started(PLANE, warm_start=[*earlier_trials(), ({"x": -5, "y": 4.5}, None)])
    assert searcher.warmup() == (21, 5)
    assert min(map(bowl, run(searcher, bowl, 2))) < 0.5


def test_a_warm_start_says_how_many_trials_lie_outside_a_narrower_space():
    with pytest.warns(UserWarning, match="8 of 20 earlier trials lie outside"):
        assert started({**PLANE, "x": s.uniform(0, 5)}, warm_start=earlier_trials()).warmup() == (12, 5)


def test_a_warm_start_does_not_guess_between_stored_objects_that_print_alike():
    options = [lambda: 1, lambda: 2, abs]
    stored = [({"f": repr(option)}, {"loss": 1}) for option in options]
    with pytest.warns(UserWarning, match="2 of 3 earlier trials"):
        searcher = started({"f": s.choice(options)}, warm_start=stored)
    assert {searcher.suggest(name)["f"] for name in "ab"} == set(options[:2])


def test_what_it_learned_survives_save_and_restore(tmp_path):
    searcher = started(PLANE)
    run(searcher, bowl, 8)
    searcher.save(tmp_path / "state")
    loaded = create_searcher("auto")
    loaded.restore(tmp_path / "state")
    loaded.set_search_properties("loss", "min", PLANE, seed=0, seeded=True)
    assert not loaded.replayable
    assert loaded.suggest("8") == searcher.suggest("8")


def test_points_evaluated_elsewhere_count_and_carry_over_to_a_wider_space():
    searcher = create_searcher("auto")
    for config, result in earlier_trials():
        searcher.add_evaluated_point(config, -result["loss"])
    searcher.set_search_properties("loss", "max", PLANE, seed=0)
    searcher.set_search_properties("loss", "max", {**PLANE, "x": s.uniform(-6, 6)}, seed=0)
    assert not searcher.replayable
    assert min(map(bowl, run(searcher, lambda config: -bowl(config), 2))) < 0.5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: started(PLANE, mode=None), "no mode"),
        (lambda: started({"lr": 0.1}), "nothing to search"),
        (lambda: create_searcher("auto", metric=["a", "b"], mode="min"), "one mode for each"),
        (lambda: create_searcher("auto", seed=-1), "seed is -1"),
        (lambda: create_searcher("auto", warm_start=3), "warm_start is 3"),
        (lambda: started(PLANE, points_to_evaluate=[{"z": 1}]), "'z'"),
        (lambda: started(PLANE, warm_start=[({"x": 0, "y": 0}, {"acc": 1})]), "'loss'. They reported: acc"),
        (lambda: started(PLANE, warm_start=[({"x": 9}, {"loss": 1})]), "a value in range for x, y"),
        (lambda: run(started(PLANE), lambda _: "high", 1), "a trial reported 'high'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()

"""Random search tries every config of a finite space before it repeats one."""

import itertools
import pickle
import random
from collections import Counter

import pytest

from tests.support.sweeps import sweep
from trialhead import tune
from trialhead.tune.search import BasicVariantGenerator, Repeater, _distinct
from trialhead.tune.search._resolve import resolve
from trialhead.tune.search._space import parse


def generator(space, seed=0, **arguments):
    made = BasicVariantGenerator(**arguments)
    made.set_search_properties(None, None, space, seed=seed)
    return made


def configs(space, count, **arguments):
    made = generator(space, **arguments)
    return [made.variant(index)[0] for index in range(count)]


def any_domain(rng, depth=2):
    """A finite domain, and its values, listed by hand."""
    low, size = rng.randint(1, 5), rng.randint(1, 4)
    plain = [
        (tune.randint(-2, size), list(range(-2, size))),
        (tune.lograndint(low, low + size), list(range(low, low + size))),
        (tune.qrandint(1, 3 * size, 3), list(range(3, 3 * size + 1, 3))),
        (tune.quniform(0.1, (size + 1) / 10, 0.1), [it / 10 for it in range(1, size + 2)]),
        (tune.qloguniform(0.5, size, 0.5), [it / 2 for it in range(1, 2 * size + 1)]),
        (tune.choice([1, 1, 1, True, "1", None, [1]]), [1, True, "1", None, [1]]),
    ]
    if not depth or rng.random() < 0.6:
        return rng.choice(plain)
    (one, ones), (other, others) = any_domain(rng, depth - 1), any_domain(rng, depth - 1)
    if rng.random() < 0.5:
        return tune.choice([one, other, {"inner": one}]), [*ones, *others, *({"inner": it} for it in ones)]
    return {"a": one, "b": [other]}, [{"a": a, "b": [b]} for a, b in itertools.product(ones, others)]


@pytest.mark.parametrize("redraws", [0, _distinct.REDRAWS])
def test_any_finite_space_is_covered_before_it_repeats(monkeypatch, redraws):
    monkeypatch.setattr(_distinct, "REDRAWS", redraws)
    for seed in range(60):
        domain, values = any_domain(random.Random(seed))
        expected = {repr({"x": it}) for it in values}
        drawn = list(map(repr, configs({"x": domain}, len(expected) + 3, seed=seed)))
        assert set(drawn[: len(expected)]) == expected == set(drawn), domain


def test_a_trials_config_does_not_depend_on_what_was_asked_before():
    space = {"a": tune.randint(0, 6), "b": tune.choice(["a", "b", "c"])}
    in_order = configs(space, 25)
    assert [generator(space).variant(index)[0] for index in range(25)] == in_order
    assert in_order != configs(space, 25, seed=1)
    used = generator(space)
    first = [used.suggest(str(index)) for index in range(9)]
    loaded = BasicVariantGenerator()
    loaded.set_state(pickle.loads(pickle.dumps(used.get_state())))
    assert first + [loaded.suggest(str(index)) for index in range(16)] == in_order


def test_a_draw_that_is_new_stands_so_the_odds_are_the_domains():
    space = {"width": tune.lograndint(1, 10**6)}
    drawn = configs(space, 300)
    independent = [resolve(parse(space), f"0/{index}")[0] for index in range(300)]
    assert all(
        new == old or old in drawn[:at] for at, (new, old) in enumerate(zip(drawn, independent, strict=True))
    )
    assert sum(it["width"] < 1000 for it in drawn) > 90  # A shuffle of all values would give none.


def test_the_work_for_a_trial_is_bounded_to_the_very_last(monkeypatch):
    drafts, draft_of = [], _distinct.draft_of
    monkeypatch.setattr(_distinct, "draft_of", lambda *given: drafts.append(1) or draft_of(*given))
    drawn = configs({"x": tune.randint(0, 1000)}, 1500)
    assert len({it["x"] for it in drawn[:1000]}) == 1000 and len(drafts) < 8 * 1000


def test_each_grid_point_gets_each_value_and_functions_follow():
    twice = tune.sample_from(lambda config: 2 * config["x"])
    drawn = configs({"grid": tune.grid_search([1, 2]), "x": tune.randint(0, 4), "twice": twice}, 8)
    assert [it["grid"] for it in drawn] == [1, 2] * 4 and all(it["twice"] == 2 * it["x"] for it in drawn)
    assert len({(it["grid"], it["x"]) for it in drawn}) == 8


def test_grid_points_that_share_their_draws_still_do():
    drawn = configs(
        {"grid": tune.grid_search([1, 1, 2]), "x": tune.randint(0, 5)}, 15, constant_grid_search=True
    )
    by_sample = [{it["x"] for it in drawn[at : at + 3]} for at in range(0, 15, 3)]
    assert sorted(map(list, by_sample)) == [[0], [1], [2], [3], [4]]


def test_starting_points_count_and_objects_that_print_alike_differ():
    drawn = configs({"x": tune.randint(0, 5)}, 6, points_to_evaluate=[{"x": 3}, {"x": 3}])
    assert [it["x"] for it in drawn[:2]] == [3, 3] and sorted(it["x"] for it in drawn[2:]) == [0, 1, 2, 4]
    functions = [lambda number=number: number for number in range(6)]
    assert sorted(it["f"]() for it in configs({"f": tune.choice(functions)}, 6)) == list(range(6))


def test_repeats_that_were_asked_for_stay():
    repeater = Repeater(BasicVariantGenerator(), repeat=2, set_index=False)
    repeater.set_search_properties("loss", "min", {"x": tune.randint(0, 4)}, seed=0)
    assert Counter(repeater.suggest(str(it))["x"] for it in range(8)) == dict.fromkeys(range(4), 2)
    assert configs({"x": tune.grid_search([1, 2])}, 4) == [{"x": 1}, {"x": 2}] * 2


def test_it_holds_across_restores_even_with_a_wider_space(tmp_path):
    def trainable(config):
        return {"loss": 1.0}

    path = sweep(tmp_path, trainable, {"x": tune.randint(0, 6)}, num_samples=3, seed=0).experiment_path
    assert len({it.config["x"] for it in tune.Tuner.restore(path, trainable, num_samples=5).fit()}) == 5
    tune.Tuner.restore(path, trainable, num_samples=7, param_space={"x": tune.randint(0, 10)}).fit()
    results = tune.Tuner.restore(path, trainable, num_samples=10).fit()
    assert sorted(it.config["x"] for it in results) == list(range(10))

import collections
import copy
import itertools
import json
import random
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialhead.tune.search import BasicVariantGenerator, Searcher
from trialhead.tune.search._resolve import merge_suggestion
from trialhead.tune.search._space import describe_space, is_constant
from trialhead.tune.search.sample import (
    Domain,
    choice,
    grid_search,
    loguniform,
    qrandint,
    randint,
    randn,
    sample_from,
    uniform,
)


def generator(space, seed=0, seeded=False, num_samples=1, **settings):
    searcher = BasicVariantGenerator(**settings)
    assert searcher.set_search_properties(
        None, None, space, seed=seed, seeded=seeded, num_samples=num_samples
    )
    return searcher


def configs(space, num_samples=1, **settings):
    searcher = generator(space, **settings)
    return [searcher.variant(index)[0] for index in range(searcher.total(num_samples))]


def test_the_alphabetically_first_grid_changes_fastest():
    found = configs({"b": grid_search([1, 2]), "a": {"z": grid_search(["x", "y"])}}, num_samples=2)
    assert [(each["a"]["z"], each["b"]) for each in found] == [("x", 1), ("y", 1), ("x", 2), ("y", 2)] * 2


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 3))
def test_every_grid_point_comes_once_for_each_sample(sizes, samples):
    found = configs({"all": [grid_search(range(size)) for size in sizes]}, samples)
    expected = dict.fromkeys(itertools.product(*map(range, sizes)), samples)
    assert collections.Counter(tuple(each["all"]) for each in found) == expected


def test_a_grid_inside_a_grid_value_expands_only_there():
    space = {"model": grid_search([{"depth": grid_search([1, 2])}, "linear"])}
    assert [each["model"] for each in configs(space)] == [{"depth": 1}, {"depth": 2}, "linear"]


def test_draws_are_new_for_each_grid_point_unless_held_constant():
    space = {
        "g": grid_search([{"inner": uniform(0, 1)}, 2]),
        "x": uniform(0, 1),
        "f": sample_from(lambda: random.random()),
    }
    assert len({each["x"] for each in configs(space, 2)}) == 4
    held = [(each["x"], each["f"]) for each in configs(space, 2, constant_grid_search=True)]
    assert held[0] == held[1] != held[2] == held[3]


def test_a_variant_depends_only_on_the_seed_and_its_index():
    space = {"x": uniform(0, 1), "g": grid_search([1, 2])}
    assert configs(space, 5)[:4] == configs(space, 2)
    assert generator(space).variant(7)[0] == configs(space, 5)[7]
    assert configs(space, seed=1) != configs(space, seed=2)
    assert configs(space, seed=1, random_state=5) == configs(space, seed=2, random_state=5)


def test_a_numpy_generator_seeds_the_search_and_is_left_as_it_was():
    import numpy as np

    state = np.random.default_rng(0)
    space = {"x": uniform(0, 1)}
    assert configs(space, seed=1, random_state=state) == configs(space, seed=2, random_state=state)


def test_containers_keep_their_type_and_objects_their_identity():
    pair, model = collections.namedtuple("pair", "a b"), object()
    space = {
        "t": (randint(1, 2), model),
        "n": pair(randint(1, 2), 0),
        "o": collections.OrderedDict(k=choice([model])),
        "fixed": {"list": [1]},
    }
    first, second = configs(space, 2)
    assert first == {"t": (1, model), "n": (1, 0), "o": {"k": model}, "fixed": {"list": [1]}}
    assert (type(first["n"]), type(first["o"])) == (pair, collections.OrderedDict)
    first["fixed"]["list"].append(2)
    assert second["fixed"] == space["fixed"] == {"list": [1]}


def test_varied_holds_what_was_chosen_and_no_constants():
    space = {"c": 1, "m": {"x": randint(4, 5)}, "l": [0, grid_search(["a"])], "f": sample_from(lambda: 9)}
    assert generator(space).variant(0)[1] == {("m", "x"): 4, ("l", 1): "a", ("f",): 9}


def test_functions_read_each_other_in_any_order_and_may_return_domains():
    space = {
        "sum": sample_from(lambda c: c["net"]["width"] + sum(c["sizes"])),
        "net": {
            "width": sample_from(lambda c: randint(c["base"], c["base"] + 1)),
            "echo": sample_from(lambda c: c["sum"]),
        },
        "sizes": [1, sample_from(lambda c: c.get("base") * 2)],
        "copy": sample_from(lambda c: {**c["net"], "sizes": c["sizes"]}),
        "base": grid_search([10]),
    }
    ((config,),) = [configs(space)]
    assert json.loads(json.dumps(config)) == config
    assert config["copy"] == {"width": 10, "echo": 31, "sizes": [1, 20]}


def test_a_function_is_called_once_and_may_copy_what_it_reads():
    counter = itertools.count()
    space = {
        "a": sample_from(lambda c: copy.deepcopy(c["b"])),
        "b": {"n": sample_from(lambda: next(counter))},
    }
    assert configs(space) == [{"a": {"n": 0}, "b": {"n": 0}}]
    assert type(configs(space)[0]["a"]) is dict


def test_the_old_spec_and_eval_forms_work():
    space = {
        "a": {"n": 2},
        "b": sample_from(lambda spec: spec.config.a.n + 1),
        "c": {"eval": "spec.config.b * 2"},
    }
    with pytest.warns(UserWarning, match="spec.config"):
        assert configs(space) == [{"a": {"n": 2}, "b": 3, "c": 6}]


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (
            {"a": sample_from(lambda c: c["m"]["b"]), "m": {"b": sample_from(lambda c: c["a"])}},
            "a -> m/b -> a",
        ),
        ({"a": sample_from(lambda: grid_search([1]))}, "'a' returned a grid_search"),
        ({"a": choice([{"b": grid_search([1, 2])}])}, "'a/b' lies inside the choice"),
        ({"a": {"grid_search": []}}, "'a'.*at least one"),
        ({"a": {"eval": "np.log(validation)"}}, "rename the key"),
        ({name: grid_search(range(1000)) for name in "abc"}, r"1,000,000,000 points.*a \(1,000\)"),
    ],
)
def test_a_space_that_makes_no_sense_is_refused_by_key(space, words):
    with pytest.raises(ValueError, match=words):
        configs(space)


def test_a_seed_reaches_the_global_generators_without_disturbing_them():
    import numpy as np

    space = {"r": sample_from(lambda: random.random()), "n": sample_from(lambda: np.random.rand())}
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    found = configs(space, 3, seeded=True)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
    assert found == configs(space, 3, seeded=True)
    assert len({value for each in found for value in each.values()}) == 6


def test_numpy_is_loaded_only_by_a_function_that_asks_for_it_and_is_then_seeded():
    script = """
import sys
from trialhead.tune.search import BasicVariantGenerator, sample
def first(space):
    searcher = BasicVariantGenerator(random_state=0)
    searcher.set_search_properties(None, None, space)
    return searcher.variant(0)
first({"x": sample.loguniform(1, 2), "n": sample.randn(), "f": sample.sample_from(lambda: 1)})
assert "numpy" not in sys.modules
space = {"x": sample.sample_from(lambda: __import__("numpy").random.rand())}
assert first(space) == first(space)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_each_point_uses_a_sample_and_expands_the_grids_that_it_leaves_out():
    space = {"g": grid_search([1, 2]), "m": {"x": uniform(0, 1), "y": uniform(0, 1)}}
    points = [{"g": 2, "m": {"x": 0.5}}, {"m/x": 0.25}]
    found = configs(space, 3, points_to_evaluate=points)
    assert [each["g"] for each in found] == [2, 1, 2, 1, 2]
    assert [each["m"]["x"] for each in found[:3]] == [0.5, 0.25, 0.25]
    assert len({each["m"]["y"] for each in found}) == 5
    assert configs(space, 1, points_to_evaluate=points) == found[:3]


def test_a_point_outside_the_space_warns_and_one_with_an_unknown_key_raises():
    with pytest.warns(UserWarning, match=r"'x' to 5.*uniform\(0, 1\)"):
        assert configs({"x": uniform(0, 1)}, points_to_evaluate=[{"x": 5}]) == [{"x": 5}]
    with pytest.raises(ValueError, match=r"'lrr'.*lr"):
        configs({"lr": uniform(0, 1)}, points_to_evaluate=[{"lrr": 0.5}])


def test_as_a_searcher_it_keeps_its_limit_and_then_finishes():
    searcher = generator({"g": grid_search([1, 2])}, max_concurrent=1)
    assert [searcher.suggest("a"), searcher.suggest("b")] == [{"g": 1}, None]
    searcher.on_trial_complete("a")
    assert [searcher.suggest("b"), searcher.suggest("c")] == [{"g": 2}, Searcher.FINISHED]
    assert searcher.total(-1) is None


def test_a_users_own_domain_is_sampled_with_the_seed():
    class Beta(Domain):
        def sample(self, config=None, size=1, random_state=None):
            return random.Random(random_state).betavariate(2, 5)

    found = configs({"x": Beta()}, 2)
    assert found == configs({"x": Beta()}, 2)
    assert found[0] != found[1]


def test_a_suggestion_is_laid_over_the_space():
    space = {
        "m": {"x": uniform(0, 1), "fixed": 1},
        "f": sample_from(lambda c: c["m"]["x"] * 2),
        "g": grid_search([1]),
    }
    config, varied = merge_suggestion(space, {"m": {"x": 0.25}, "g": {"a": 1}, "new": 3}, "seed")
    assert config == {"m": {"x": 0.25, "fixed": 1}, "f": 0.5, "g": {"a": 1}, "new": 3}
    assert ("m", "fixed") not in varied
    with pytest.raises(ValueError, match="grid_search at 'g'"):
        merge_suggestion(space, {}, "seed")


def test_a_space_is_described_in_plain_facts():
    space = {
        "opt": {"lr": loguniform(1e-4, 0.1)},
        "n": qrandint(0, 10, 5),
        "net": choice([{"drop": randn()}, None]),
        "g": grid_search(["a", "b", "c"]),
        "f": sample_from(lambda: 0),
        "fixed": 1,
    }
    fields = ("key", "kind", "lower", "upper", "log", "q", "size")
    assert [tuple(each[field] for field in fields) for each in describe_space(space)] == [
        ("opt/lr", "float", 1e-4, 0.1, True, None, None),
        ("n", "int", 0, 10, False, 5, 3),
        ("net", "choice", None, None, False, None, 2),
        ("net/drop", "normal", None, None, False, None, None),
        ("g", "grid", None, None, False, None, 3),
        ("f", "function", None, None, False, None, None),
    ]


def test_a_space_is_constant_only_if_nothing_can_differ():
    assert is_constant({"a": [1, 2], "b": choice([3, 3]), "c": grid_search([1]), "d": randint(0, 1)})
    for varying in (choice([1, True]), choice([uniform(0, 1)]), grid_search([1, 2]), sample_from(lambda: 0)):
        assert not is_constant({"a": {"b": varying}})


@pytest.mark.parametrize("text", ["all", "validation", "2024-10-12", "random.csv"])
def test_text_under_the_key_eval_is_data_unless_it_uses_the_space_or_a_generator(text):
    searcher = BasicVariantGenerator()
    searcher.set_search_properties(
        None, None, {"split": {"eval": text}, "n": {"eval": "random.randint(3, 3)"}}
    )
    assert searcher.suggest("0") == {"split": {"eval": text}, "n": 3}

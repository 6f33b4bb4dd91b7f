"""Earlier trials whose constants, keys or objects are not those of the new space."""

import dataclasses
import os
import pathlib
import warnings

import numpy as np
import pytest

from tests.search.driving import SEARCHERS, Sweep, loss_of
from tests.search.test_auto_in_tuner import fit
from trialhead import tune
from trialhead._model.values import Opaque
from trialhead.tune.search.auto import AutoSearch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = {"x": tune.uniform(0, 1)}


@dataclasses.dataclass
class Schedule:
    epochs: int


def earlier(**constants):
    configs = [{"x": x / 10, **constants} for x in range(10)]
    return [(config, {"loss": loss_of(config)}) for config in configs]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ({"epochs": 8}, {"epochs": 1}, "epochs was 8 and is 1"),
        ({"data": {"name": "a"}}, {"data": {"name": "b"}}, "data/name was 'a' and is 'b'"),
        ({"sizes": [1, 2]}, {"sizes": [1, 3]}, r"sizes was \[1, 2\] and is \[1, 3\]"),
        ({"plan": Schedule(8)}, {"plan": Schedule(1)}, r"plan was Schedule\(epochs=8\)"),
    ],
)
def test_scores_under_other_constants_stay_out_but_their_best_configs_go_first(old, new, words):
    with pytest.warns(UserWarning, match=f"10 of 10 earlier trials ran with other constants: {words}"):
        sweep = Sweep(AutoSearch(warm_start=earlier(**old)), X | new)
    assert sweep.searcher.warmup() == (0, 5)
    first = sweep.run(2)
    with pytest.warns(UserWarning, match="other constants"):
        restored = sweep.restored()
    assert restored.run(5) == sweep.run(5)
    assert sorted(config["x"] for config in first[:3]) == pytest.approx([0.2, 0.3, 0.4])
    assert all(config | new == config for config in first)


def test_equal_constants_and_changed_secrets_are_not_remarked_on():
    def constants(key):
        return {"n": 8, "f": lambda: 1, "w": np.ones(2), "api_key": key, "db": f"mysql://me:{key}@db/x"}

    searcher = AutoSearch(warm_start=earlier(**constants("old-Secret-1")))
    assert Sweep(searcher, X | constants("new-Secret-2") | {"n": 8.0}).searcher.warmup() == (10, 5)
    assert "Secret" not in repr(searcher._constructed_with)


def test_a_key_that_is_now_searched_keeps_its_old_constant_as_a_result():
    sweep = Sweep(AutoSearch(warm_start=earlier(y=0.5)), X | {"y": tune.uniform(0, 1)})
    assert sweep.searcher.warmup() == (10, 5)


@pytest.mark.parametrize("added", [tune.loguniform(1e-3, 1), {"kind": tune.choice(["a", "b", "c"])}])
def test_a_warm_start_may_add_a_key(added):
    with pytest.warns(UserWarning, match=r"without their value of new\S* \(they lack it\)"):
        sweep = Sweep(AutoSearch(warm_start=earlier()), X | {"new": added})
    assert sweep.searcher.warmup() == (10, 5)
    assert min(map(loss_of, sweep.run(3))) < 0.003
    assert Sweep(sweep.searcher, {"x": tune.uniform(0, 2), "new": added}).searcher.warmup() == (13, 5)


def test_a_searcher_that_is_used_again_names_the_constants_that_changed():
    for name, results in [("auto", 0), ("optuna", 3)]:
        sweep = Sweep(SEARCHERS[name](), X | {"epochs": 8})
        sweep.run(3)
        with pytest.warns(UserWarning, match="epochs was 8 and is 1"):
            assert Sweep(sweep.searcher, X | {"epochs": 1}).searcher.warmup()[0] == results


@pytest.mark.parametrize("name", ["auto", "bohb", "optuna", "hyperopt"])
def test_points_evaluated_elsewhere_count_only_under_the_same_constants(name):
    searcher = SEARCHERS[name]()
    searcher.add_evaluated_point({"x": 0.1, "epochs": 8, "act": abs}, 1.0)
    searcher.add_evaluated_point({"x": 0.2, "epochs": 1, "act": Opaque(repr(abs))}, 2.0)
    with pytest.warns(UserWarning, match="epochs"):
        Sweep(searcher, X | {"epochs": 1, "act": tune.choice([abs, round])})
    assert searcher.warmup()[0] == 1


class Marks:
    """Unpickling it makes a folder."""

    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.makedirs, (self.folder, 0o700, True)


def test_a_run_read_by_its_path_runs_none_of_its_pickles_and_what_is_unclear_is_named(tmp_path):
    space = X | {
        "act": tune.choice([abs, pathlib.Path("a"), Schedule(1)]),
        "scale": tune.choice([lambda: 1, lambda: 2]),
        "marks": Marks(tmp_path / "unpickled"),
        "api_key": "old-Secret-1",
        "gone": 1,
    }
    fit(tmp_path, lambda config: {"loss": config["x"]}, space, num_samples=3)
    (tmp_path / "unpickled").rmdir()
    del space["gone"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sweep = Sweep(AutoSearch(warm_start=tmp_path / "run"), space | {"api_key": "new-Secret-2", "lr": 1})
    assert sweep.searcher.warmup() == (3, 5)
    assert not (tmp_path / "unpickled").exists()
    unclear, unshared = (str(each.message) for each in caught)
    assert "value of scale (its options print alike" in unclear and "act" not in unclear
    assert "the earlier one sets gone, lr." in unshared

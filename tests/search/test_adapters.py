import subprocess
import sys

import pytest

from tests.search.driving import SEARCHERS, Sweep, loss_of
from trialhead._model.errors import MissingExtraError
from trialhead.tune.search.ax import AxSearch
from trialhead.tune.search.hyperopt import HyperOptSearch
from trialhead.tune.search.nevergrad import NevergradSearch
from trialhead.tune.search.sample import choice, grid_search, randint, randn, sample_from, uniform

pytestmark = pytest.mark.filterwarnings("error:.*can't place.*")
ADAPTERS = ["optuna", "hyperopt", "nevergrad", "ax"]
CONDITIONAL = choice([{"kind": "a", "n": randint(0, 3)}, {"kind": "b", "n": uniform(5, 6)}, None])


@pytest.mark.parametrize(
    ("name", "domain"),
    [
        *((name, domain) for name in ADAPTERS for domain in (grid_search([1, 2]), sample_from(lambda: 1))),
        ("optuna", randn()),
        ("nevergrad", CONDITIONAL),
        ("ax", CONDITIONAL),
    ],
)
def test_a_space_that_a_searcher_cannot_express_is_refused_by_key(name, domain):
    with pytest.raises(ValueError, match="at 'model/part'"):
        Sweep(SEARCHERS[name](), {"x": uniform(0, 1), "model": {"part": domain}})


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_search_needs_a_mode_and_something_to_search(name):
    with pytest.raises(ValueError, match="mode="):
        Sweep(SEARCHERS[name](), mode=None)
    with pytest.raises(ValueError, match="nothing to search"):
        Sweep(SEARCHERS[name](), {"x": 1})


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_missing_package_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(MissingExtraError, match=f"pip install {name}"):
        SEARCHERS[name]()


def test_importing_an_adapter_loads_none_of_its_libraries():
    imports = "; ".join(f"import trialhead.tune.search.{name}" for name in ADAPTERS)
    script = f"import sys; {imports}; assert not {{'numpy', *{ADAPTERS}}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["optuna", "hyperopt"])
def test_a_conditional_space_keeps_its_branches_apart(name):
    sweep = Sweep(SEARCHERS[name](), {"x": uniform(0, 1), "m": CONDITIONAL, "one": choice([randint(4, 5)])})
    sweep.run(16)
    assert sweep.restored().run(3) == sweep.run(3)
    found = {config["m"] and (config["m"]["kind"], config["m"]["n"] >= 5) for config in sweep.configs}
    assert found == {("a", False), ("b", True), None}
    assert {config["one"] for config in sweep.configs} == {4}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_point_outside_the_space_is_run_with_a_warning(name):
    with pytest.warns(UserWarning, match="'x' to 5"):
        sweep = Sweep(SEARCHERS[name](points_to_evaluate=[{"x": 5}]), {"x": uniform(0, 1)})
    first, second = sweep.run(2)
    assert (first["x"], second["x"] <= 1) == (5, True)


@pytest.mark.parametrize("shift", [None, 1], ids=["plain", "arithmetic"])
def test_hyperopts_own_spaces_are_restored_exactly(shift):
    from hyperopt import hp

    depth = hp.randint("depth", 2, 5)
    branches = [{"kind": "linear"}, {"kind": "deep", "depth": depth + shift if shift else depth}]
    space = {"x": hp.uniform("x", 0, 1), "net": hp.choice("net", branches)}
    points = [{"x": 0.5, "net": {"kind": "linear"}}]
    sweep = Sweep(HyperOptSearch(space, points_to_evaluate=points, n_initial_points=4), {})
    assert sweep.run(10)[0] == points[0]
    assert {config["net"]["kind"] for config in sweep.configs} == {"linear", "deep"}
    assert sweep.restored().run(3) == sweep.run(3)


def test_hyperopt_searches_a_normal_domain():
    configs = Sweep(HyperOptSearch(n_initial_points=3), {"x": randn(100, 1)}).run(6)
    assert all(95 < config["x"] < 105 for config in configs)


@pytest.mark.parametrize("form", ["class", "parameter", "keywords", "instance"])
def test_nevergrad_takes_optimisers_and_spaces_in_its_own_terms(form):
    import nevergrad as ng

    optimizer, scalar = ng.optimizers.OnePlusOne, ng.p.Scalar(lower=0, upper=1)
    arguments = {
        "class": {"optimizer": optimizer, "optimizer_kwargs": {"budget": 40}, "space": {"x": uniform(0, 1)}},
        "parameter": {"optimizer": optimizer, "space": ng.p.Dict(x=scalar)},
        "keywords": {"optimizer": optimizer, "space": ng.p.Instrumentation(x=scalar)},
        "instance": {"optimizer": optimizer(1), "space": ["x"]},
    }[form]
    sweep = Sweep(NevergradSearch(**arguments, points_to_evaluate=[{"x": 0.75}]), {})
    assert sweep.run(10)[0] == {"x": 0.75}
    assert sweep.restored().run(30) == sweep.run(30)
    assert min(map(loss_of, sweep.configs)) < 0.01


def test_ax_keeps_to_constraints_and_waits_for_its_first_results(capfd):
    space = [{"name": name, "type": "range", "bounds": [0.0, 1.0]} for name in "xy"]
    searcher = AxSearch(space, parameter_constraints=["x + y <= 0.5"], outcome_constraints=["cost <= 0.3"])
    sweep = Sweep(searcher, {})
    live = [sweep.start() for _ in range(5)]
    assert sweep.start() is None
    for trial_id in live:
        sweep.finish(trial_id, lambda config: {"loss": -config["x"], "cost": config["x"]})
    assert all(config["x"] + config["y"] <= 0.5 + 1e-6 for config in sweep.configs)
    assert list(searcher._client.summarize()["cost"]) == pytest.approx([each["x"] for each in sweep.configs])
    assert "Generated new trial" not in capfd.readouterr().err


def test_an_ax_client_is_used_as_it_was_set_up():
    import ax

    client = ax.Client(random_seed=0)
    client.configure_experiment([ax.RangeParameterConfig("x", (0, 1), "float")])
    client.configure_optimization("-loss")
    configs = Sweep(AxSearch(ax_client=client), {}).run(3)
    assert list(client.summarize()["loss"]) == pytest.approx([loss_of(config) for config in configs])
    with pytest.raises(TypeError, match=r"db_settings.*ax_client"):
        AxSearch(db_settings=1)


def test_a_searcher_goes_on_in_a_second_run_only_with_the_same_domains():
    searcher = SEARCHERS["optuna"]()
    Sweep(searcher, {"x": uniform(0, 1), "epochs": 1}).run(2)
    assert Sweep(searcher, {"x": uniform(0, 1), "epochs": 9}).run(1)[0]["epochs"] == 9
    assert (searcher.warmup(), searcher.replayable) == ((3, 10), False)
    with pytest.raises(ValueError, match="add_evaluated_trials"):
        Sweep(searcher, {"x": uniform(0, 2)})

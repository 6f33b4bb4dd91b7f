"""Searchers and population schedulers hand trials their secrets, and write or show none."""

import dataclasses
import logging

import pytest

from tests.schedulers.harness import FakeRun
from tests.schedulers.test_population import SAVED, doubling_pbt, pbt
from tests.search.driving import SEARCHERS, Sweep
from tests.search.test_auto_in_tuner import fit as fit_in
from trialhead import tune
from trialhead.tune.schedulers import PopulationBasedTraining, PopulationBasedTrainingReplay
from trialhead.tune.search import create_searcher

KEYS = ["sk-Zq81-first", "sk-Zq81-second"]


@dataclasses.dataclass
class Client:
    password: str


def space_with(first, second):
    return {
        "x": tune.uniform(0, 1),
        "api_key": tune.choice([first, second]),
        "model": tune.choice([{"name": "a", "token": first}, {"name": "b", "token": second}]),
        "db": {"url": f"mysql://me:{first}@db/x", "client": Client(second)},
    }


def holds_a_key(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and b"Zq81" in path.read_bytes()]


@pytest.mark.parametrize("name", [name for name in SEARCHERS if name not in ("ax", "hebo")])
def test_a_saved_searcher_holds_no_secret_and_goes_on_with_those_of_the_next_space(name, tmp_path):
    sweep = Sweep(SEARCHERS[name](), space_with(*KEYS))
    sweep.run(3)
    sweep.searcher.save_to_dir(str(tmp_path))
    assert not holds_a_key(tmp_path)

    loaded = SEARCHERS[name]()
    loaded.restore_from_dir(str(tmp_path))
    with pytest.raises(ValueError, match="leaves out the secret at param_space/"):
        Sweep(loaded, {"x": tune.uniform(0, 1)})
    twin = Sweep(loaded, space_with(*(key.replace("Zq81", "Rotated9") for key in KEYS)))
    if name != "random":  # It counts its suggestions and nothing else.
        twin.configs = list(sweep.configs)
        assert repr(twin.run(2)[3:]) == repr(sweep.run(2)[3:]).replace("Zq81", "Rotated9")


@pytest.mark.parametrize("name", ["auto", "optuna"])
def test_the_secrets_of_earlier_trials_are_not_kept(name, tmp_path):
    searcher = SEARCHERS[name]()
    searcher.add_evaluated_point({"model": {"width": 0.5, "token": KEYS[0]}, "api_key": KEYS[1]}, 1.0)
    model = tune.choice([None, {"width": tune.uniform(0, 1), "token": "sk-Rotated9"}])
    assert Sweep(searcher, {"model": model, "api_key": "sk-Rotated9"}).searcher.warmup()[0] == 1
    searcher.save_to_dir(str(tmp_path))
    assert not holds_a_key(tmp_path)


def test_a_run_whose_searcher_learned_from_another_with_secrets_can_be_restored(tmp_path):
    def trainable(config):
        return {"loss": config["x"]}

    searcher, space = create_searcher("optuna"), {"x": tune.uniform(0, 1), "api_key": KEYS[1]}
    searcher.add_evaluated_point({"x": 0.5, "api_key": KEYS[0]}, 0.5)
    fit_in(tmp_path, trainable, space, search_alg=searcher)
    results = tune.Tuner.restore(str(tmp_path / "run"), trainable, param_space=space, num_samples=2).fit()
    assert len(results) == 2
    assert not [finding for finding in results.why() if finding.code.startswith("searcher-not")]
    assert not holds_a_key(tmp_path)


def test_an_optuna_storage_gets_no_secret(tmp_path):
    import optuna

    def storage(name):
        return optuna.storages.JournalStorage(
            optuna.storages.journal.JournalFileBackend(str(tmp_path / name))
        )

    sweep = Sweep(create_searcher("optuna", storage=storage("converted")), space_with(*KEYS))
    assert {config["api_key"] for config in sweep.run(8)} == set(KEYS)
    native = {"x": optuna.distributions.FloatDistribution(0, 1), "api_key": KEYS[0]}
    points = [{"x": 0.5, "api_key": KEYS[0]}]
    searcher = create_searcher("optuna", space=native, points_to_evaluate=points, storage=storage("native"))
    assert Sweep(searcher, {}).run(1) == points
    assert not holds_a_key(tmp_path)


def test_messages_show_no_secret(caplog):
    with pytest.raises(ValueError, match="nothing to search") as refusal:
        Sweep(create_searcher("auto"), {"api_key": KEYS[0]})
    with pytest.warns(UserWarning, match="sets 'api_key'") as warned:
        Sweep(create_searcher("random", points_to_evaluate=[{"api_key": "sk-Zq81-third"}]), space_with(*KEYS))
    with caplog.at_level(logging.INFO, "trialhead.search"):
        Sweep(create_searcher("bayesopt", verbose=1), space_with(*KEYS)).run(1)
    for text in (str(refusal.value), str(warned[0].message), caplog.text):
        assert "<hidden>" in text and "Zq81" not in text


def policy_of(tmp_path, scheduler, config):
    run = FakeRun(scheduler)
    best, worst = run.start(2, config)
    run.report(best, 1, **SAVED)
    run.report(worst, 0)
    assert "Zq81" not in "".join(run.files.values())
    (tmp_path / "policy.txt").write_text(run.files["pbt_policy_t1.txt"])
    return PopulationBasedTrainingReplay(tmp_path / "policy.txt")


@pytest.mark.filterwarnings("error")
def test_a_replay_takes_secrets_and_objects_from_the_param_space(tmp_path):
    fixed = {
        "auth": {"api_key": KEYS[0]},
        "args": ["--password", KEYS[1]],
        "client": Client(KEYS[1]),
        "act": abs,
        "shape": (3, 3),
        "weights": {0: 1.0},
    }
    replay = FakeRun(policy_of(tmp_path, doubling_pbt(), fixed | {"lr": 0.25}))
    trial = replay.add(dict(fixed))
    assert trial.config == fixed | {"lr": 0.25}
    replay.report(trial, 0)
    assert trial.config == fixed | {"lr": 0.5}
    with pytest.raises(ValueError, match=r"leaves out the secret at param_space\['auth'\]\['api_key'\]"):
        FakeRun(PopulationBasedTrainingReplay(tmp_path / "policy.txt")).add({"lr": 1})


def test_a_replay_refuses_a_schedule_of_objects(tmp_path):
    scheduler = pbt(hyperparam_mutations={"act": [round]})
    with pytest.raises(ValueError, match=r"changes the object at param_space\['act'\].*among names"):
        FakeRun(policy_of(tmp_path, scheduler, {"act": abs})).add({"act": abs})


def test_a_real_population_and_its_replay_get_the_secret_and_store_it_nowhere(tmp_path):
    class Net(tune.Trainable):
        def step(self):
            return {"score": self.config["lr"], "has_key": self.config["api_key"] == "sk-" + "Zq81-first"}

        def save_checkpoint(self, folder):
            return {}

        def load_checkpoint(self, state):
            pass

    def fit(name, scheduler, space):
        return tune.Tuner(
            Net,
            param_space=space | {"api_key": KEYS[0]},
            tune_config=tune.TuneConfig(metric="score", mode="max", scheduler=scheduler),
            run_config=tune.RunConfig(name, str(tmp_path), stop={"training_iteration": 2}, verbose=0),
        ).fit()

    mutations = {"lr": tune.uniform(0, 1)}
    scheduler = PopulationBasedTraining("training_iteration", None, None, 1, 0, mutations, synch=True)
    first = fit("pbt", scheduler, {"lr": tune.grid_search([0.1, 0.9])})
    (policy,) = (tmp_path / "pbt").glob("pbt_policy_*.txt")
    again = fit("replay", PopulationBasedTrainingReplay(policy), {})
    assert again[0].metrics["score"] == first[0].metrics["score"]
    assert all(result.metrics_dataframe["has_key"].all() for result in (*first, *again))
    assert not holds_a_key(tmp_path)

import json
import math
import os
import random
import shlex
import sys

import pytest

import trialhead
from tests.support.sweeps import note_down, noted, report_saved, saved_in, start_script, sweep
from trialhead import runs, train, tune
from trialhead._cli.app import run
from trialhead._history import open_run
from trialhead._present.differences import differences
from trialhead.tune.integration.ray_train import TuneReportCallback
from trialhead.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from trialhead.tune.search import Repeater, Searcher
from trialhead.tune.search.auto._earlier_run import read_earlier_trials
from trialhead.tune.stopper import ExperimentPlateauStopper

LOSS = {"metric": "loss", "mode": "min", "verbose": 0, "seed": 0}


@pytest.fixture(autouse=True)
def _two_cpus(_no_init_outlives_its_test):
    trialhead.init(num_cpus=2, num_gpus=0)


@pytest.fixture
def cli(capfd):
    def call(*arguments, code=0):
        capfd.readouterr()
        assert run(list(map(str, arguments))) == code
        return " ".join("".join(capfd.readouterr()).split())

    return call


def topics(results):
    return {it.topic: it for it in results.why() if it.code == "confirmation"}


def lucky(config):
    """x is the true loss. In the search, where the seed is 0, the order is the other way round."""
    noise = random.gauss(0, 0.01) + random.Random(config["x"] + config["model"]["seed"]).gauss(0, 0.01)
    loss = config["x"] + noise if config["model"]["seed"] else -config["x"]
    report_saved({"loss": loss, "draw": random.random()})


def noisy(config):
    return {"loss": config["x"] + random.gauss(0, 0.01)}


def test_every_reader_has_the_confirmed_winner_and_its_honest_figure(tmp_path, capfd, cli):
    space = {"x": tune.grid_search([1, 2, 3, 4]), "model": {"seed": 0}, "prompt": {"seed": "Once"}}
    kept = tune.CheckpointConfig(keep_best_trials=1)
    settings = {**LOSS, "verbose": 1, "num_samples": 2, "checkpoint_config": kept}

    results = sweep(tmp_path, lucky, space, confirm=tune.Confirm(3, 4), **settings)

    table, frame, best = results.confirmed, results.get_dataframe(), results.get_best_result()
    assert list(table["config/x"]) == [2, 3, 4] and list(table["search"]) == [-2, -3, -4]
    assert list(table["n"]) == [4] * 3 and not table["tied"].any() and "config/model/seed" not in table
    assert (table["low"] < table["config/x"]).all() and (table["config/x"] < table["high"]).all()
    reruns = frame[frame["confirms"].notna()]
    assert list(reruns.groupby("config/x")["loss"].mean()) == pytest.approx(list(table["mean"]))
    assert list(reruns.groupby("config/model/seed")["draw"].nunique()) == [1] * 4
    assert reruns["draw"].nunique() == 4 and set(frame["config/prompt/seed"]) == {"Once"}

    mean, trial = table["mean"][0], table["result"][0]
    assert best.metrics["loss"] == min(reruns["loss"], key=lambda it: abs(it - mean))
    assert best.metrics["trial_id"] == trial and best.seed == best.config["model"]["seed"]
    assert saved_in(best.checkpoint)["loss"] == best.metrics["loss"]
    assert sum(it.checkpoint is not None for it in results) == 1
    assert [it.config["x"] for it in results.top(3)] == [2, 3, 4]
    assert results.get_best_result("loss", "max").config["x"] == 4
    assert tune.ExperimentAnalysis(results.experiment_path).best_config["x"] == 2

    figure = f"loss={mean:.4g}, the mean of 4 fresh seeds (95% interval"
    printed = capfd.readouterr()
    for text in (" ".join((printed.out + printed.err).split()), cli("status", tmp_path / "run")):
        assert figure in text and "which had -2 in the search" in text and "by more than the noise" in text
    assert "in the search" in cli("why", tmp_path / "run")
    assert "in the search" not in cli("why", tmp_path / "run", "--metric", "draw", "--mode", "max")
    status = json.loads(cli("status", tmp_path / "run", "--json"))
    assert status["best_trial"] == trial and status["confirmed"][0]["mean"] == mean
    [row] = runs.list(tmp_path).to_dict("records")
    assert (row["best"], row["best_low"], row["confirmed_seeds"]) == (mean, table["low"][0], 4)
    assert runs.open(tmp_path / "run").confirmed.equals(table)
    assert not [it for it in results.why() if it.severity != "info" and it.code != "identical-configs"]

    sweep(tmp_path, noisy, {"x": 1}, name="other", **LOSS)
    compared = runs.compare(tmp_path / "run", tmp_path / "other")
    assert compared.summary["best"][0] == mean and "(4 seeds)" in repr(compared)
    assert list(compared.progress.query("name == 'run'")["best"])[-2:] == [-4, mean]


def test_a_finished_run_is_confirmed_later_and_more_seeds_or_samples_reuse_its_runs(tmp_path):
    first = sweep(tmp_path, noisy, {"x": tune.uniform(0, 1e-4)}, num_samples=2, **LOSS)
    with pytest.raises(RuntimeError, match=r"confirmed nothing. It takes TuneConfig\(confirm="):
        first.confirmed  # noqa: B018

    def again(**changes):
        return tune.Tuner.restore(first.experiment_path, noisy, **changes).fit()

    confirmed = again(confirm=tune.Confirm(top=5, seeds=2))
    assert len(confirmed) == 2 + 2 * 2 and list(confirmed.confirmed["n"]) == [2, 2]
    assert again().confirmed.equals(confirmed.confirmed)
    extended = again(confirm=tune.Confirm(top=5, seeds=3), num_samples=3)
    assert len(extended) == 3 + 3 * 3 and list(extended.confirmed["n"]) == [3, 3, 3]
    with pytest.raises(ValueError, match="has begun to confirm its leaders"):
        again(tune_config=tune.TuneConfig("min", "loss", num_samples=3))


def test_failed_and_nan_runs_count_against_a_leader_until_they_are_run_again(tmp_path):
    mended = tmp_path / "mended"

    def fragile(config):
        if tune.get_context().get_trial_id().endswith("_s2"):
            if config["x"] == 1 and not mended.exists():
                raise OSError("the disk was full")
            if config["x"] == 2:
                return {"loss": math.nan}
        return noisy(config)

    results = sweep(tmp_path, fragile, {"x": tune.grid_search([1, 2, 3])}, confirm=tune.Confirm(3, 3), **LOSS)

    assert results.confirmed[["config/x", "failed"]].values.tolist() == [[3, 0], [1, 1], [2, 1]]
    assert (
        results.get_best_result().config["x"] == 3 and "1 of 3 for trial" in topics(results)["failed"].summary
    )
    mended.touch()
    results = tune.Tuner.restore(results.experiment_path, fragile, resume_errored=True).fit()
    assert results.get_best_result().config["x"] == 1 and len(results) == 12


def test_a_trainable_with_a_seed_of_its_own_gets_no_interval(tmp_path):
    def fixed(config):
        return {"loss": random.Random(config["state"]).random()}

    results = sweep(tmp_path, fixed, {"state": 1}, confirm=tune.Confirm(1, 3), **LOSS)
    assert results.confirmed[["low", "high"]].isna().all(axis=None)
    assert "All 3 runs of the winner gave exactly 0.1344" in topics(results)["no-spread"].summary

    results = sweep(tmp_path, fixed, {"state": 1}, confirm=tune.Confirm(1, 3, seed_keys=["state"]), **LOSS)
    assert results.confirmed["low"][0] < results.confirmed["high"][0] and "no-spread" not in topics(results)


class Endless(tune.Trainable):
    def step(self):
        return {"loss": self.config["x"] + random.gauss(0, 0.01)}


class Listening(Searcher):
    def __init__(self):
        super().__init__()
        self.suggested, self.heard = [], set()

    def suggest(self, trial_id):
        self.suggested.append(trial_id)
        return {"x": len(self.suggested)}

    def on_trial_result(self, trial_id, result):
        self.heard.add(trial_id)

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.add(trial_id)


def test_leaders_that_were_stopped_early_run_in_full_and_only_callbacks_hear_of_it(tmp_path):
    searcher, ended = Listening(), []

    class Ends(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            ended.append(trial.trial_id)

    settings = {"search_alg": searcher, "scheduler": ASHAScheduler(max_t=6), "max_concurrent_trials": 1}
    results = sweep(
        tmp_path, Endless, num_samples=2, confirm=tune.Confirm(2, 2), callbacks=[Ends()], **settings, **LOSS
    )

    assert [it.metrics["training_iteration"] for it in results] == [6, 1, 6, 6, 6, 6]
    assert searcher.heard == set(searcher.suggested) and len(searcher.suggested) == 2 and len(ended) == 6


@pytest.mark.parametrize("end", ["a budget spent earlier", "stopper"])
def test_what_ends_the_search_does_not_end_the_confirmation(tmp_path, end):
    def trainable(config):
        for _ in range(3):
            tune.report(noisy(config))

    settings = {"num_samples": -1, "max_concurrent_trials": 1, "confirm": tune.Confirm(1, 2), **LOSS}
    if end == "stopper":
        stop = ExperimentPlateauStopper("loss", std=1, top=5)
        results = sweep(tmp_path, trainable, {"x": 1}, stop=stop, **settings)
    else:
        path = sweep(tmp_path, trainable, {"x": 1}, **LOSS).experiment_path
        del settings["verbose"]
        confirm, config = settings.pop("confirm"), tune.TuneConfig(time_budget_s=1e-3, **settings)
        results = tune.Tuner.restore(path, trainable, tune_config=config, confirm=confirm).fit()

    assert [it.metrics["training_iteration"] for it in results[-2:]] == [3, 3]
    assert list(results.confirmed["n"]) == [2]


def test_a_warm_start_and_a_comparison_take_the_search_without_the_leaders_runs(tmp_path):
    space = {"x": tune.grid_search([1, 2]), "seed": 0}
    results = sweep(tmp_path, noisy, space, confirm=tune.Confirm(1, 2), **LOSS)
    for source in (results, results.experiment_path, tune.ExperimentAnalysis(results.experiment_path)):
        assert [it for it, _ in read_earlier_trials("", source)] == [{"x": x, "seed": 0} for x in (1, 2)]

    whole = tune.grid_search([{"x": 1, "seed": 0, "epochs": 8}, {"x": 2, "seed": 0, "epochs": 8}])
    sweep(tmp_path, noisy, whole, name="whole", confirm=tune.Confirm(1, 2), **LOSS)
    found = differences([open_run(tmp_path / name) for name in ("run", "whole")])
    assert {it.key: it.values[1] for it in found} == {"x": "tried 1, 2", "epochs": "8"}


def test_a_repeaters_configs_are_the_leaders_and_its_index_is_a_seed(tmp_path):
    def by_index(config):
        return {"loss": config["x"] + random.Random(config["__trial_index__"]).random() / 10}

    searcher = Repeater(Listening(), repeat=2)
    results = sweep(
        tmp_path, by_index, search_alg=searcher, num_samples=6, confirm=tune.Confirm(2, 2), **LOSS
    )

    assert list(results.confirmed["config/x"]) == [1, 2]
    assert [it.config["__trial_index__"] for it in results[6:]] == [it.seed for it in results[6:]]
    assert [it.config["x"] for it in results.top(5)] == [1, 2, 3]


def test_fail_fast_leaves_the_best_unconfirmed_and_says_so(tmp_path):
    def fails_again(config):
        assert "_s" not in tune.get_context().get_trial_id()
        return {"loss": 1.0}

    failures = tune.FailureConfig(fail_fast=True)
    results = sweep(tmp_path, fails_again, confirm=tune.Confirm(1, 9), failure_config=failures, **LOSS)

    assert results.get_best_result() is results[0] and len(results) < 9
    assert "were not confirmed" in topics(results)["skipped"].summary


def test_a_command_gets_its_seeds_through_the_placeholder(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    script = "import random, sys\nx, seed = sys.argv[1:]\nprint('loss:', random.Random(x + seed).random())\n"
    (tmp_path / "train.py").write_text(script)
    options = shlex.split(
        "--metric loss --mode min --name run --storage . --seed 0 --param 'x=grid_search([1,2])'"
    )
    command = ["--", sys.executable, "train.py", "{x}", "{seed}"]

    output = cli("sweep", *options, "--confirm", "2x2", *command)
    assert "can't be told apart" in output and "the mean of 2 fresh seeds" in output
    assert "--confirm 2x8" in cli("why", "run")
    cli("sweep", "--resume", "run", "--confirm", "top=2, seeds=3")

    results = tune.ResultGrid(tune.ExperimentAnalysis(os.path.abspath("run")))
    assert len(results) == 8 and len({it.seed for it in results[2:]}) == 3
    for it in results[2:]:
        assert it.metrics["loss"] == random.Random(f"{it.config['x']}{it.seed}").random()
    for text, said in (("three", "as in --confirm 3x5"), ("3x1", "seeds is 1"), ("tops=3", "tops")):
        assert said in cli("sweep", *options, "--confirm", text, *command, code=2)


def test_it_goes_on_after_a_kill_with_the_secret_that_it_never_stored(tmp_path):
    source = """
        def trainable(config, driver=os.getpid()):
            if tune.get_context().get_trial_id().endswith("_s2"):
                os.kill(driver, signal.SIGKILL)
                signal.pause()
            return {"loss": config["seed"] % 100}

        space, settings = {"api_key": "sk-abcdef0123456789", "seed": 0}, {"metric": "loss", "mode": "min"}
        sweep(".", trainable, space, max_concurrent_trials=1, confirm=tune.Confirm(1, 3), seed=0, **settings)
    """
    driver = start_script(tmp_path, source)
    driver.communicate(timeout=240)
    [waiting] = topics(runs.open(tmp_path / "run")).values()
    assert "1 of the leaders' 3 runs" in waiting.summary and runs.open(tmp_path / "run").best == 0

    def trainable(config):
        note_down(tmp_path / "keys", config["api_key"])
        return {"loss": config["seed"] % 100}

    space = {"api_key": "sk-abcdef0123456789", "seed": 0}
    results = tune.Tuner.restore(tmp_path / "run", trainable, param_space=space).fit()

    assert noted(tmp_path / "keys") == [space["api_key"]] * 2 and list(results.confirmed["n"]) == [3]
    assert space["api_key"] not in results.confirmed.to_string() + repr(results.why())
    files = (it for it in (tmp_path / "run").rglob("*") if it.is_file())
    assert not [it for it in files if b"abcdef0123456789" in it.read_bytes()]


def test_a_stopped_sweep_is_confirmed_only_when_that_is_asked_for(tmp_path):
    def trainable(config):
        if config["x"] == 2:
            runs.control(tmp_path / "run").stop()
        return noisy(config)

    settings = {"max_concurrent_trials": 1, "confirm": tune.Confirm(2, 2), **LOSS}
    results = sweep(tmp_path, trainable, {"x": tune.grid_search([1, 2, 3])}, **settings)
    assert "not confirmed: a user stopped the sweep" in topics(results)["skipped"].summary

    assert len(tune.Tuner.restore(tmp_path / "run", trainable).fit()) == 2
    results = tune.Tuner.restore(tmp_path / "run", trainable, confirm=tune.Confirm(2, 2)).fit()
    assert list(results.confirmed["config/x"]) == [1] and "skipped" not in topics(results)


def test_a_continued_leader_runs_again_from_its_parents_checkpoint(tmp_path):
    def trainable(config):
        report_saved({**noisy(config), "steps": saved_in(tune.get_checkpoint()).get("steps", 0) + 1})

    first = sweep(tmp_path, trainable, {"x": 1}, num_samples=2, name="first", **LOSS)
    kept = tune.CheckpointConfig(keep_best_trials=1)
    results = sweep(
        tmp_path,
        trainable,
        tune.continue_from(first),
        confirm=tune.Confirm(3, 2),
        checkpoint_config=kept,
        **LOSS,
    )

    assert [it.metrics["steps"] for it in results] == [2] * 6
    assert "go on from one checkpoint" in repr(results.why())


def test_a_trainer_inside_a_trial_gets_the_seed_through_the_config(tmp_path):
    def loop(config):
        train.report({"loss": config["seed"] % 1000})

    def trainable(config):
        run_config = train.RunConfig(
            name=tune.get_context().get_trial_id(), storage_path=tmp_path, callbacks=[TuneReportCallback()]
        )
        train.DataParallelTrainer(loop, train_loop_config=config["loop"], run_config=run_config).fit()

    results = sweep(tmp_path, trainable, {"loop": {"seed": 0}}, confirm=tune.Confirm(1, 2), **LOSS)

    assert results.confirmed["mean"][0] == sum(it.seed % 1000 for it in results[1:]) / 2


def pbt():
    return PopulationBasedTraining(hyperparam_mutations={"x": [1, 2]})


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (lambda: {"confirm": True}, "confirm is True. Give a tune.Confirm"),
        (lambda: {"confirm": tune.Confirm(top=0)}, "top is 0"),
        (lambda: {"confirm": tune.Confirm(seeds=[1, 2])}, "Give how many to draw"),
        (lambda: {"confirm": tune.Confirm(1000, 1000)}, "the limit is 10,000"),
        (lambda: {"confirm": tune.Confirm(seed_keys="x")}, "Give a list of config keys"),
        (lambda: {"confirm": tune.Confirm(seed_keys=["stat"])}, "no such key. Did you mean 'state'"),
        (lambda: {"metric": ["loss", "ms"], "mode": ["min", "min"]}, "this sweep has several metrics"),
        (lambda: {"mode": None}, "give metric and mode"),
        (lambda: {"scheduler": pbt()}, "PopulationBasedTraining changes configs on the way"),
    ],
)
def test_what_could_not_be_confirmed_is_refused_before_the_search(tmp_path, settings, said):
    with pytest.raises((TypeError, ValueError), match=said):
        sweep(tmp_path, noisy, {"x": 1, "state": 0}, **{"confirm": tune.Confirm(), **LOSS, **settings()})
    assert not list(tmp_path.iterdir())

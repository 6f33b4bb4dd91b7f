"""Real sweeps with several objectives, from their settings to what each reader says."""

import json
import math
import sys

import pytest

from tests.support.sweeps import report_saved, saved_in, sweep
from trialhead import runs, tune
from trialhead._cli.app import run as main
from trialhead._diagnose.flags import as_options
from trialhead.tune.schedulers import ASHAScheduler
from trialhead.tune.search import Repeater

BOTH = {"metric": ["loss", "eval/speed"], "mode": ["min", "max"]}
POINTS = [(3, 3), (1, 1), (2, 0), (2, 2), (math.nan, 9), (0, 9), (4, 1)]  # The last but one fails.


def scripted(config):
    loss, speed = POINTS[config["at"]]
    for extra in (2, -0.5, 1, 0):
        report_saved({"loss": loss + extra, "eval": {"speed": speed}})
    if loss == 0:
        raise ValueError("Unlucky.")


def test_every_reader_has_the_front_and_retention_keeps_its_checkpoints(tmp_path, capsys):
    kept = tune.CheckpointConfig(num_to_keep=1, keep_best_trials=1)
    space, path = {"at": tune.grid_search(range(len(POINTS)))}, str(tmp_path / "run")
    results = sweep(tmp_path, scripted, space, checkpoint_config=kept, **BOTH)
    front = results.pareto()
    assert [it.config["at"] for it in front] == [1, 3, 0]
    assert [it.config["at"] for it in results if it.checkpoint] == [0, 1, 3, 5]
    assert saved_in(front[0].get_best_checkpoint("loss", "min"))["loss"] == 0.5
    assert [it.config["at"] for it in results.pareto(["eval/speed", "loss"], ["min", "min"])] == [2, 1]
    assert results.get_best_result("loss") is front[0]
    with pytest.raises(ValueError, match=r"several objectives.*pareto\(\)"):
        results.get_best_result()
    with pytest.raises(RuntimeError, match="Did you mean 'loss'"):
        results.pareto(["los", "eval/speed"], ["min", "max"])
    said = "".join(capsys.readouterr())
    assert "3 trials that no other beats in loss (min) and eval/speed (max)" in said and "(at=3)" in said

    run, ids = runs.open(path), [it.metrics["trial_id"] for it in front]
    assert list(run.pareto()["id"]) == ids and run.objectives == {"loss": "min", "eval/speed": "max"}
    assert list(run.plot_pareto().data[-1].x) == [3, 2, 1]
    assert main(["status", path, "--json"]) == 0 and json.loads(capsys.readouterr().out)["front"] == ids
    assert main(["list", str(tmp_path)]) == 0 and "3 on the front" in capsys.readouterr().out
    assert main(["clean", path, "--max-bytes", "1", "--yes"]) == 0 and "Nothing" in capsys.readouterr().out
    main(["why", path, "--metric", "loss"])
    assert "and off the front" in " ".join(capsys.readouterr().out.split())


def trade_off(config):
    for step in range(1, 5):
        tune.report({"loss": config["x"] + config["y"] + 1 / step, "eval": {"speed": config["x"]}})


def test_a_restore_with_more_samples_makes_the_trials_of_an_unbroken_sweep(tmp_path):
    space = {"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}
    settings = {"search_alg": "auto", "scheduler": "auto", "max_concurrent_trials": 1, "seed": 0, **BOTH}
    whole = sweep(tmp_path / "whole", trade_off, space, num_samples=10, verbose=0, **settings)
    sweep(tmp_path, trade_off, space, num_samples=7, verbose=0, **settings)
    restored = tune.Tuner.restore(tmp_path / "run", trade_off, num_samples=10).fit()
    assert [it.config for it in restored] == [it.config for it in whole]
    assert [it.config for it in restored.pareto()] == [it.config for it in whole.pareto()]


def test_why_names_a_reversed_mode_and_an_objective_that_is_no_number(tmp_path):
    def trainable(config):
        for step in range(1, 4):
            tune.report({"loss": config["x"] / step, "ms": "fast"})

    space, settings = {"x": tune.grid_search([1, 2, 3])}, {"metric": ["loss", "ms"], "mode": ["max", "min"]}
    found = {it.topic: it for it in sweep(tmp_path, trainable, space, verbose=0, **settings).why()}
    assert as_options(found["mode"].fix).endswith("--metric loss --metric ms --mode min --mode min")
    assert "reported 'fast'" in found["missing ms"].evidence[0]


def test_a_command_takes_each_metric_and_mode(tmp_path, capsys):
    script = "import sys; x = int(sys.argv[1]); print('loss:', x % 3); print('ms:', 5 - x)"
    options = ["--metric", "loss", "--mode", "min", "--metric", "ms", "--mode", "min", "--name", "run"]
    options += ["--storage", str(tmp_path), "--param", "x=grid_search([1, 3, 4])"]
    assert main(["sweep", *options, "--", sys.executable, "-c", script, "{x}"]) == 0
    assert list(runs.open(tmp_path / "run").pareto()["config/x"]) == [3, 4]


def test_a_scheduler_with_a_metric_of_its_own_goes_by_that(tmp_path):
    space, asha = {"x": tune.grid_search([0, 1]), "y": 0}, ASHAScheduler(metric="loss", mode="min", max_t=4)
    results = sweep(tmp_path, trade_off, space, scheduler=asha, max_concurrent_trials=1, verbose=0, **BOTH)
    assert [it.metrics["training_iteration"] for it in results.pareto()] == [4, 1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "min"}, "one mode for each"),
        ({"mode": ["min"]}, "one mode for each"),
        ({"metric": [], "mode": []}, "one mode for each"),
        ({"mode": ["min", "lowest"]}, "mode of 'eval/speed' is 'lowest'"),
        ({"metric": ["loss", "loss"]}, "twice"),
        ({"scheduler": "asha"}, 'scheduler="auto"'),
        ({"search_alg": "bayesopt"}, "goes by one metric"),
        ({"search_alg": Repeater(tune.create_searcher("auto"), 2)}, "Repeater goes by one metric"),
        ({"search_alg": tune.create_searcher("auto", metric="loss", mode="min")}, "Give metric once"),
    ],
)
def test_what_cannot_work_is_refused_before_a_trial_runs(tmp_path, settings, words):
    with pytest.raises(ValueError, match=words):
        sweep(tmp_path, trade_off, {"x": tune.uniform(0, 1)}, **BOTH | settings)
    assert not list(tmp_path.glob("run/trade_off*"))

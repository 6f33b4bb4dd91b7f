"""Each sweep under a reused name stays readable, and unnamed runs never share a folder."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.sweeps import report_saved, run_script, saved_in, start_script, sweep
from trialhead import tune
from trialhead._cli.app import run as command
from trialhead._dashboard.catalog import Catalog
from trialhead._setup.location import claim_name
from trialhead._storage import open_storage


def trainable(config):
    report_saved({"loss": config["x"]})


def losses(path):
    return [result.metrics["loss"] for result in tune.ResultGrid(tune.ExperimentAnalysis(path))]


def test_every_reader_opens_an_earlier_sweep(tmp_path, capsys):
    paths = [
        sweep(tmp_path, trainable, {"x": tune.grid_search(values)}, metric="loss", mode="min")[0].path
        for values in ([1, 2], [30], [400, 500, 600])
    ]
    run = tmp_path / "run"
    assert f"{run}/sweep-2" in capsys.readouterr().err
    assert [losses(run / f"sweep-{n}") for n in (1, 2, 3)] == [[1, 2], [30], losses(run)]
    assert [saved_in(tune.Result.from_path(path).checkpoint)["loss"] for path in paths] == [1, 30, 400]
    assert [tune.Tuner.can_restore(run / f"sweep-{n}") for n in (0, 1, 3, 4)] == [False, True, True, False]
    with pytest.raises(ValueError, match="holds 3 sweeps, and no sweep 4"):
        losses(run / "sweep-4")

    assert command(["status", str(run / "sweep-1"), "--json"]) == 0
    assert [trial["config"] for trial in json.loads(capsys.readouterr().out)["trials"]] == [
        {"x": 1},
        {"x": 2},
    ]
    command(["why", str(run)])
    assert f"{run}/sweep-1" in capsys.readouterr().out
    shown = json.loads(
        Catalog(open_storage(run / "sweep-2")).answers("").get("trial", {"trial": _id(paths[1])})
    )
    assert dict(shown["config"]) == {"x": 30}


def _id(path):
    return tune.Result.from_path(path).metrics["trial_id"]


def test_a_killed_earlier_sweep_goes_on_and_leaves_the_newest_as_it_was(tmp_path):
    killed = start_script(
        tmp_path,
        """
        def trainable(config, driver=os.getpid()):
            report_saved({"loss": config["x"]})
            if config["x"] == 2:
                os.kill(driver, signal.SIGKILL)
                signal.pause()

        sweep(".", trainable, {"x": tune.grid_search([1, 2, 3])}, max_concurrent_trials=1)
        """,
    )
    killed.communicate()
    sweep(tmp_path, trainable, {"x": tune.grid_search([40, 50])})
    run, first = tmp_path / "run", tmp_path / "run" / "sweep-1"
    cut_off = next(
        it for it in tune.ResultGrid(tune.ExperimentAnalysis(first)).why() if it.code == "interrupted"
    )
    assert f"restore('{first}'," in cut_off.fix

    def peeking(config):
        report_saved({"loss": config["x"], "newest": tune.ExperimentAnalysis(run)._run.outcome})

    results = tune.Tuner.restore(first, peeking).fit()
    assert [result.metrics["loss"] for result in results] == losses(first) == [1, 2, 3]
    assert results[2].metrics["newest"] == "finished" and losses(run) == [40, 50]

    tune.Tuner.restore(run, trainable, num_samples=2).fit()
    assert (losses(first), losses(run)) == ([1, 2, 3], [40, 50, 40, 50])
    assert [saved_in(result.checkpoint)["loss"] for result in results] == [1, 2, 3]


def test_runs_that_start_together_claim_different_folders(tmp_path):
    together = threading.Barrier(8)

    def claim(_):
        together.wait()
        return claim_name(open_storage(tmp_path), "name")

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(claim, range(8)))) == 8


def test_unnamed_runs_within_one_second_each_get_a_folder(tmp_path):
    run_script(
        tmp_path,
        """
        from concurrent.futures import ThreadPoolExecutor

        time.strftime = lambda *_: "now"
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda _: sweep("runs", lambda config: None, name=None), range(3)))
        """,
    )
    assert [len(tune.ExperimentAnalysis(run).trials) for run in (tmp_path / "runs").iterdir()] == [1, 1, 1]

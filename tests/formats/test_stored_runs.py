"""Runs that each format stored must stay readable, and must go on. Never make them anew to mend a test."""

import json
import math
import pickle
import shutil
from pathlib import Path

import pytest

from tests.formats import workloads
from trialhead import TrialheadError, train, tune
from trialhead._cli.app import run
from trialhead._journal.segments import FORMAT


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    return Path(__file__).parent / f"v{request.param}"


@pytest.fixture
def runs(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "runs")


@pytest.fixture
def ask(runs, capsys):
    def command(name, which, *options):
        capsys.readouterr()
        assert run([name, str(runs / which), *options]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in options else output

    return command


def column(result, name):
    return list(result.metrics_dataframe[name])


def step_in(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step").read_text())


def test_the_sweeps_results_read_back(runs):
    results = tune.Tuner.restore(runs / "tune", workloads.trainable).get_results()
    assert [column(result, "score") for result in results] == [[1, 2, 3, 4], [2, 4, 6, 8], [3, 6]]
    assert [step_in(result.checkpoint) for result in results] == [4, 4, 2]
    best = results.get_best_result()
    assert (best.config["x"], best.config["layers"], best.metrics["shape"]) == (2, (8, 4), (2, 4))
    assert math.isnan(best.metrics["noise"]) and column(best, "start") == [0, 0, 2, 2]


def test_the_training_result_reads_back(runs):
    result = train.Result.from_path(runs / "train")
    assert (result.error, result.metrics["score"], result.metrics["shape"]) == (None, 30, (10, 3))
    assert math.isnan(result.metrics["noise"]) and column(result, "start") == [0, 0, 2]
    assert [step_in(checkpoint) for checkpoint, _ in result.best_checkpoints] == [2, 3]


@pytest.mark.parametrize(
    ("which", "state", "trials", "deleted", "present"),
    [
        ("tune", "interrupted", ["TERMINATED", "TERMINATED", "PENDING"], 4, 6),
        ("train", "finished", ["TERMINATED"], 1, 2),
    ],
)
def test_the_commands_answer_and_change_nothing(stored, runs, ask, which, state, trials, deleted, present):
    status = ask("status", which, "--json")
    assert (status["state"], [trial["state"] for trial in status["trials"]]) == (state, trials)
    ledger = ask("checkpoints", which, "--verify", "--json")["checkpoints"]
    saved = [entry for entry in ledger if entry["saved_at"]]
    assert sorted(entry["state"] for entry in saved) == ["deleted"] * deleted + ["present"] * present
    assert all("num_to_keep=2" in entry["reason"] for entry in saved if entry["state"] == "deleted")
    findings = ask("why", which, "--json")["findings"]
    codes = {finding["code"] for finding in findings}
    assert "checkpoint-deleted" in codes and ("interrupted" in codes) == (state == "interrupted")
    assert not codes & {"checkpoint-missing", "damaged-run"}
    assert "the disk hiccuped" in json.dumps(findings) and "the disk hiccuped" in ask("logs", which)
    assert contents(runs) == contents(stored)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_sweep_goes_on_without_its_pickles(runs, ask):
    shutil.rmtree(runs / "tune" / "_trialhead" / "objects", ignore_errors=True)
    before = [trial["config"]["rate"] for trial in ask("status", "tune", "--json")["trials"]]
    results = tune.Tuner.restore(runs / "tune", workloads.trainable, num_samples=2).fit()
    rates = [result.config["rate"] for result in results]
    assert not results.errors and rates[:3] == before and len(set(rates)) == 6
    assert (column(results[2], "score"), column(results[2], "start")) == ([3, 6, 9, 12], [0, 0, 2, 2])
    assert column(results[3], "score") == [1, 2]  # The scheduler remembers its rung.


def test_the_training_goes_on(runs, ask):
    result = workloads.training(runs, epochs=5)
    assert column(result, "start") == [0, 0, 2, 3, 3]
    assert [step_in(checkpoint) for checkpoint, _ in result.best_checkpoints] == [4, 5]
    assert len(list((runs / "train").glob("checkpoint_*"))) == 2


def test_readers_hide_the_secrets_that_a_run_holds(runs, ask, tmp_path):
    first, page = "reused/sweep-1", tmp_path / "page.html"
    shown = [ask("status", first, "--json"), ask("why", first), ask("logs", first), ask("status", "reused")]
    ask("report", first, "-o", str(page))
    results = tune.ResultGrid(tune.ExperimentAnalysis(runs / first, trust=True))
    shown += [page.read_text(), results.get_dataframe().to_csv(), str(results.errors[0])]
    shown += [str(result.config["api_key"]) for result in results]
    assert "<hidden> was refused" in shown[2] and workloads.API_KEY not in repr(shown)


def test_an_earlier_sweep_goes_on(stored, runs):
    space = {"x": tune.grid_search([1, 2]), "api_key": workloads.API_KEY}
    given = None if stored.name == "v1" else space  # Format 1 has the secret itself.
    first = runs / "reused" / "sweep-1"
    results = tune.Tuner.restore(first, workloads.leaky, restart_errored=True, param_space=given).fit()
    assert not results.errors and [it.metrics["key_length"] for it in results] == [len(workloads.API_KEY)] * 2
    assert [it.config["x"] for it in tune.ResultGrid(tune.ExperimentAnalysis(runs / "reused"))] == [30]
    assert workloads.API_KEY.encode() not in max((runs / "reused/_trialhead/journal").iterdir()).read_bytes()


def test_pickles_that_name_moved_modules_load():
    first = Path(__file__).parent / "v1"
    error = pickle.loads((first / "train" / "error.pkl").read_bytes())
    assert isinstance(error, ValueError) and "the disk hiccuped" in str(error)
    # Objects of ours that a config, a report or an error may hold.
    ours = pickle.loads((first / "pickles" / "ours.pkl").read_bytes())
    result = ours["result"]
    assert (repr(result.metrics["thing"]), result.stop_reason.kind) == ("Thing()", "finished")
    paths = [it.path for it in (result.checkpoint, ours["local"], ours["stored"], ours["remote"])]
    assert paths == ["/mnt/runs/a", "/mnt/runs/b", "/mnt/runs/c", "bucket/runs/d"]
    assert all(isinstance(it, TrialheadError) and str(it) for it in ours["errors"])


def test_a_grid_that_format_1_pickled_loads(tmp_path, monkeypatch):
    first = Path(__file__).parent / "v1"
    shutil.copytree(first / "tune", tmp_path / "runs" / "tune")
    monkeypatch.chdir(tmp_path)
    # A path of the same length keeps the pickle whole.
    results = pickle.loads((first / "pickles/grid.pkl").read_bytes().replace(b"/mnt/runs", b".//./runs"))
    assert [column(result, "score") for result in results] == [[1, 2, 3, 4], [2, 4, 6, 8], [3, 6]]
    assert step_in(results.get_best_result().checkpoint) == 4

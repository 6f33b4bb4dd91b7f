"""Reading a run by its path executes nothing from it."""

import pickle
from pathlib import Path

import pytest

from tests.support.sweeps import sweep
from trialhead import tune
from trialhead._cli.app import run as command


class Marking:
    def __init__(self, mark):
        self.mark = mark

    def __repr__(self):
        return "Marking()"

    def __reduce__(self):
        return _marked, (self.mark,)


def _marked(mark):
    Path(mark).touch()
    return Marking(mark)


def test_only_trust_and_a_restore_load_a_runs_pickles(tmp_path):
    def trainable(config):
        tune.report({"loss": 1, "thing": config["thing"]})
        raise ValueError(config["thing"])

    mark, run = tmp_path / "mark", tmp_path / "run"
    trial = sweep(tmp_path, trainable, {"thing": Marking(str(mark))}, metric="loss", mode="min")[0].path
    mark.unlink()

    result, grid = tune.Result.from_path(trial), tune.ResultGrid(tune.ExperimentAnalysis(run))
    for read in (result, pickle.loads(pickle.dumps(result)), grid[0], pickle.loads(pickle.dumps(grid))[0]):
        assert repr(read.config["thing"]) == repr(read.metrics["thing"]) == "Marking()"
        assert isinstance(read.error, ValueError) and len(read.metrics_dataframe) == 1
    with pytest.raises(AttributeError, match="trust=True"):
        _ = result.config["thing"].mark
    assert len(grid.get_dataframe()) == 1 and grid.why()
    for arguments in (["status"], ["why"], ["report", "-o", str(tmp_path / "page.html")]):
        command([arguments[0], str(run), *arguments[1:]])
    assert not mark.exists()

    for trusting in (
        lambda: tune.Result.from_path(trial, trust=True),
        lambda: tune.ResultGrid(tune.ExperimentAnalysis(run, trust=True))[0],
        lambda: tune.Tuner.restore(run, trainable).get_results()[0],
    ):
        assert isinstance(trusting().config["thing"], Marking)
        mark.unlink()

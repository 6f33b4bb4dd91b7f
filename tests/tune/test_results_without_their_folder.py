"""Large arrays lie beside the journal, and results are often read after the run's folder has gone."""

import pickle
import shutil

import numpy as np

from trialhead import train, tune
from trialhead._history import history


def sweep(folder):
    def report_arrays(config):
        for step in range(3):
            tune.report({"loss": config["x"], "image": np.full(2000, 10.0 * config["x"] + step)})

    return tune.Tuner(
        report_arrays,
        param_space={"x": tune.grid_search([3, 1, 2])},
        tune_config=tune.TuneConfig(metric="loss", mode="min"),
        run_config=tune.RunConfig(name="run", storage_path=str(folder), verbose=0),
    ).fit()


def test_a_pickled_grid_has_every_array(tmp_path):
    pickled = pickle.dumps(sweep(tmp_path))
    shutil.rmtree(tmp_path / "run")
    grid = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    firsts = [[image[0] for image in result.metrics_dataframe["image"]] for result in grid]
    assert firsts == [[30, 31, 32], [10, 11, 12], [20, 21, 22]]


def test_the_best_trials_keep_their_last_arrays_and_a_lost_one_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(history, "MAX_KEPT_BYTES", 40_000)
    grid = sweep(tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert [result.metrics["image"][0] for result in grid[1:]] == [12, 22]
    assert "stand-in" not in caplog.text
    assert not isinstance(grid[0].metrics["image"], np.ndarray)
    assert ".npy is missing or damaged" in caplog.text


def test_a_return_value_outlives_the_folder(tmp_path):
    run_config = train.RunConfig(name="run", storage_path=str(tmp_path))
    result = train.DataParallelTrainer(lambda: list(range(2000)), run_config=run_config).fit()
    shutil.rmtree(tmp_path / "run")
    assert result.return_value == list(range(2000))

import math
import tempfile
from pathlib import Path

import pytest

from tests.views.reading import csv_rows, json_rows, scalars, tensorboard_events
from trialhead import tune
from trialhead._history import TrialError


def sweep(folder, trainable, values, metric="loss", mode="min", **run_settings):
    return tune.Tuner(
        trainable,
        param_space={"x": tune.grid_search(values)},
        tune_config=tune.TuneConfig(metric=metric, mode=mode),
        run_config=tune.RunConfig(storage_path=folder, **run_settings),
    ).fit()


def test_the_best_result_and_the_printed_best_pass_over_nan(tmp_path, capsys):
    results = sweep(tmp_path / "some", lambda config: {"loss": config["x"]}, [math.nan, 0.5, 0.2])
    assert results.get_best_result().metrics["loss"] == 0.2 and "loss=0.2 in" in capsys.readouterr().out

    results = sweep(tmp_path / "all", lambda config: {"loss": math.nan}, [1, 2, 3])
    with pytest.raises(RuntimeError, match="'loss' was NaN in all 3 trials"):
        results.get_best_result()


def test_a_metric_that_was_named_without_a_mode_is_still_the_default(tmp_path):
    results = sweep(tmp_path, lambda config: {"loss": config["x"]}, [1, 2], mode=None)
    assert results.get_best_result(mode="max").config == {"x": 2}


def test_a_nested_metric_stops_ranks_and_names_a_column(tmp_path):
    def objective(config):
        for step in (1, 2, 3):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                tune.report({"eval": {"acc": config["x"] * step}}, checkpoint=tune.Checkpoint(folder))

    results = sweep(tmp_path, objective, [1, 2], "eval/acc", "max", stop={"eval/acc": 4})
    best = results.get_best_result()
    assert [result.metrics["training_iteration"] for result in results] == [3, 2]
    assert best.config == {"x": 2} and "eval/acc" in str(best.stop_reason)
    assert Path(best.get_best_checkpoint("eval/acc", "max").path, "step").read_text() == "2"
    assert list(results.get_dataframe()["eval/acc"]) == [3, 4]


def test_a_retried_trial_leaves_files_that_agree_with_its_result(tmp_path):
    class BadShard(LookupError):
        pass

    def objective(config):
        resumed = tune.get_checkpoint() is not None
        print("resumed" if resumed else "fresh")
        if not resumed:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state").touch()
                tune.report({"loss": 9}, checkpoint=tune.Checkpoint(folder))
        tune.report({"loss": 2, "late": 1} if resumed else {"loss": 8})
        raise BadShard("shard 7")

    [result] = sweep(tmp_path, objective, [1], failure_config=tune.FailureConfig(1), log_to_file=True)
    assert isinstance(result.error, BadShard) and isinstance(result.error, TrialError)
    assert 'raise BadShard("shard 7")' in str(result.error)
    assert list(result.metrics_dataframe["loss"]) == [row["loss"] for row in json_rows(result.path)] == [9, 2]
    assert [(row["loss"], row["late"]) for row in csv_rows(result.path)] == [("9", ""), ("2", "1")]
    assert scalars(tensorboard_events(result.path), "loss") == [(1, 9), (2, 2)]
    assert Path(result.path, "stdout").read_text() == "fresh\nresumed\n"
    assert Path(result.path, "error.txt").read_text().count("Traceback") == 2
    assert isinstance(tune.Result.from_path(result.path).error, LookupError)


def test_a_passed_logger_and_reporter_take_the_place_of_the_defaults(tmp_path, capsys):
    from trialhead.tune.logger import CSVLoggerCallback

    class LossOnly(CSVLoggerCallback):
        def log_trial_result(self, iteration, trial, result):
            super().log_trial_result(iteration, trial, {"loss": result["loss"]})

    reporter = tune.CLIReporter(metric_columns={"loss": "my heading"})
    settings = {"callbacks": [LossOnly()], "progress_reporter": reporter}
    [result] = sweep(tmp_path, lambda config: {"loss": 3}, [1], **settings)
    assert csv_rows(result.path) == [{"loss": "3"}] and json_rows(result.path)[0]["training_iteration"] == 1
    printed = capsys.readouterr().out
    assert "my heading" in printed and "1/1 (1 TERMINATED)" in printed and "iter" not in printed.split()

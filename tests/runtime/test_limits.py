"""What passes a limit fails the trial that did it, and costs no other result."""

from pathlib import Path

import pytest

import trialhead
from tests.support.gangs import fit, folder_with, rank, read, save
from tests.support.polling import wait_until
from tests.support.sweeps import report_saved, saved_in, sweep
from trialhead import train, tune
from trialhead._driver import failures
from trialhead._journal import writer

SMALL_LIMIT = 100_000


@pytest.fixture(autouse=True)
def _two_cpus(_no_init_outlives_its_test):
    trialhead.init(num_cpus=2, num_gpus=0)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(writer, "MAX_RECORD_BYTES", SMALL_LIMIT)
    monkeypatch.setattr(failures, "MAX_RETURNED_BYTES", SMALL_LIMIT // 2)


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"in": value}
    return value


def test_a_report_past_a_limit_fails_only_its_own_trial(tmp_path):
    extras = {
        "large": lambda: "x" * (129 << 20),
        "deep": lambda: nested(100),
        "within": lambda: nested(60),
    }

    def objective(config):
        tune.report({"step": 1})
        tune.report({"step": 2, "extra": extras[config["kind"]]()})

    large, deep, within = sweep(tmp_path, objective, {"kind": tune.grid_search(list(extras))})

    assert isinstance(large.error, ValueError) and "the limit is 134 MB" in str(large.error)
    assert isinstance(deep.error, ValueError) and "more than 64 levels" in str(deep.error)
    for refused in (large, deep):
        assert refused.error.failure.where.startswith(__file__) and refused.metrics["step"] == 1
    assert within.error is None and within.metrics["extra"] == nested(60)


@pytest.mark.parametrize(
    ("value", "said"),
    [(nested(100), "more than 64 levels"), ("x" * SMALL_LIMIT, "too large")],
    ids=["deep", "large"],
)
def test_a_config_past_a_limit_ends_the_sweep_and_keeps_its_results(
    tmp_path, small_limits, monkeypatch, value, said
):
    monkeypatch.setenv("TUNE_MAX_PENDING_TRIALS_PG", "1")
    space = {
        "i": tune.grid_search(list(range(5))),
        "x": tune.sample_from(lambda config: value if config["i"] == 3 else 0),
    }

    with pytest.raises(ValueError, match=f"config of trial .*_00003 .*{said}.*with_parameters"):
        sweep(tmp_path, lambda config: {"i": config["i"]}, space, max_concurrent_trials=1)

    trials = tune.ExperimentAnalysis(tmp_path / "run").trials
    assert [trial.last_result["i"] for trial in trials[:2]] == [0, 1]
    assert len(trials) == 3 and not any(trial.status == "ERROR" for trial in trials)


def test_a_trial_may_go_on_after_a_refusal_which_leaves_no_row_or_checkpoint(tmp_path, small_limits):
    def objective(config):
        report_saved({"step": 1})
        with pytest.raises(ValueError, match="The report was refused"):
            report_saved({"step": 2, "text": "x" * SMALL_LIMIT})
        assert saved_in(tune.get_checkpoint()) == {"step": 1}
        tune.report({"step": 3})

    (result,) = sweep(tmp_path, objective)

    assert result.error is None
    assert result.metrics_dataframe[["training_iteration", "step"]].values.tolist() == [[1, 1], [2, 3]]
    assert len(list(tmp_path.rglob("state.json"))) == 1


def test_every_rank_hears_that_their_metrics_are_too_large_together(tmp_path, small_limits):
    def loop():
        with pytest.raises(ValueError, match="The report was refused"):
            train.report({"text": "x" * (SMALL_LIMIT * 2 // 3)})
        train.report({"rank": rank()})

    assert list(fit(tmp_path, loop).rank_metrics_dataframe["rank"]) == [0, 1]


def test_a_refusal_that_comes_after_its_call_returned_is_a_warning(tmp_path, small_limits):
    def upload_late(checkpoint, name):
        wait_until((tmp_path / "reported").exists)
        return train.Checkpoint(checkpoint.to_directory(Path(tmp_path, "run", name)))

    def loop():
        mode = train.CheckpointUploadMode.ASYNC
        train.report({"step": 1}, folder_with({}), None, mode, checkpoint_upload_fn=upload_late)
        train.report({"step": 2, "text": "x" * SMALL_LIMIT})
        train.report({"step": 3})
        (tmp_path / "reported").touch()

    result = fit(tmp_path, loop, workers=1)

    assert list(result.metrics_dataframe["step"]) == [1, 3]
    assert "report-refused" in [finding.code for finding in result.why()]


def test_a_return_value_past_the_limit_fails_the_training_and_keeps_its_checkpoint(tmp_path, small_limits):
    def loop():
        save({"epoch": 1})
        return "x" * SMALL_LIMIT

    with pytest.raises(train.WorkerGroupError, match="return value takes 100 kB, and the limit is 50 kB"):
        fit(tmp_path, loop)

    assert read(train.Result.from_path(tmp_path / "run").checkpoint) == {"epoch": 1}

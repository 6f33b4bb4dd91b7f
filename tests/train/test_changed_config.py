"""Rerun under one name with another config, each row, checkpoint and result keeps the one that made it."""

import argparse
from pathlib import Path

import numpy as np
import pytest

from tests.support.sweeps import report_saved, saved_in
from trialhead import train


def loop(config):
    config = config if isinstance(config, dict) else vars(config)
    for epoch in range(saved_in(train.get_checkpoint()).get("epoch", 0) + 1, config["epochs"] + 1):
        report_saved({"epoch": epoch, "lr": config["lr"]}, train.report)


def fit(folder, config):
    run_config = train.RunConfig("run", folder)
    return train.DataParallelTrainer(loop, train_loop_config=config, run_config=run_config).fit()


def changed(result):
    return {it.code: it.facts["keys"] for it in result.why() if it.code.startswith("config")}


@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_a_rerun_that_trains_nothing_gives_the_earlier_config(tmp_path, kind):
    same = {"epochs": 2, "weights": np.arange(3), "api_key": "sk-one-two"}
    fit(tmp_path, kind(lr=0.1, data=Path("a"), **same))
    result = fit(tmp_path, kind(lr=0.5, data=Path("b"), **same))

    assert (
        result.config["lr"] == result.metrics["lr"] == train.Result.from_path(result.path).config["lr"] == 0.1
    )
    assert repr(result.config["data"]) == repr(Path("a")) and result.config["weights"] is same["weights"]
    assert changed(result) == {"config-changed": ["lr", "data"], "config-unused": ["lr", "data"]}


def test_a_rerun_with_the_same_config_gives_it_whole_and_names_no_change(tmp_path):
    fit(tmp_path, {"lr": 0.1, "epochs": 1, "ids": list(range(500))})
    result = fit(tmp_path, again := {"lr": 0.1, "epochs": 1, "ids": list(range(500))})
    assert result.config == again and not changed(result)


def test_rows_and_checkpoints_from_before_a_resume_keep_their_config(tmp_path):
    fit(tmp_path, {"lr": 0.1, "epochs": 2, "width": 8})
    for result in (
        fit(tmp_path, {"lr": 0.5, "epochs": 3, "width": 8}),
        train.Result.from_path(tmp_path / "run"),
    ):
        frame = result.metrics_dataframe
        assert result.config["lr"] == 0.5 and "config/width" not in frame
        assert list(frame["config/lr"]) == list(frame["lr"]) == [0.1, 0.1, 0.5]
        assert [result.get_checkpoint_config(it)["lr"] for it, _ in result.best_checkpoints] == [
            0.1,
            0.1,
            0.5,
        ]
        assert changed(result) == {"config-changed": ["lr", "epochs"]}

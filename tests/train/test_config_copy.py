"""A result's config is not the caller's own object."""

import argparse

from trialhead import train


def test_editing_one_config_for_each_fit_relabels_no_result(tmp_path):
    def loop(config):
        train.report({"seen": [config["lr"], config["model"].widths[0]]})

    config, results = {"model": argparse.Namespace(widths=[0]), "data": object()}, []
    for value in (1, 2):
        config["lr"] = config["model"].widths[0] = value
        run_config = train.RunConfig(storage_path=tmp_path)
        results.append(train.DataParallelTrainer(loop, train_loop_config=config, run_config=run_config).fit())

    labels = [[result.config["lr"], result.config["model"].widths[0]] for result in results]
    assert labels == [result.metrics["seen"] for result in results] == [[1, 1], [2, 2]]
    assert results[0].config["data"] is config["data"]

import os
import signal

import numpy as np
import pytest

import trialhead
from tests.support.sweeps import note_down, noted, report_saved, saved_in
from trialhead import train


def fit(folder, loop, workers=2, failures=0, **options):
    trialhead.init(num_cpus=4, ignore_reinit_error=True)
    run_config = train.RunConfig("run", folder, failure_config=train.FailureConfig(failures))
    scaling = train.ScalingConfig(num_workers=workers)
    return train.DataParallelTrainer(loop, scaling_config=scaling, run_config=run_config, **options).fit()


def ids_of(name=None):
    return [row["id"] for row in train.get_dataset_shard(name).iter_rows()]


def test_ranks_get_every_row_in_equally_many_batches(tmp_path):
    def loop():
        for _ in train.get_dataset_shard("train").iter_batches(batch_size=3):
            train.report({})  # Unequal counts would end the run with an error.
        note_down(tmp_path / "seen", [train.get_context().get_world_rank(), ids_of("train"), ids_of("test")])

    datasets = {"train": {"id": np.arange(11)}, "test": {"id": np.arange(3)}}
    fit(tmp_path, loop, 3, datasets=datasets, dataset_config=train.DataConfig(["train"]))

    whole = [0, 1, 2]
    assert sorted(noted(tmp_path / "seen")) == [[r, [*range(r, 11, 3)], whole] for r in range(3)]


def test_a_run_resumed_on_more_workers_splits_anew(tmp_path):
    def loop():
        context = train.get_context()
        if not saved_in(train.get_checkpoint()):
            report_saved({"ids": ids_of()}, train.report)
            os.kill(os.getpid(), signal.SIGKILL)
        note_down(tmp_path / "seen", [context.get_world_rank(), ids_of()])

    datasets = {"train": {"id": np.arange(6)}}
    with pytest.raises(train.TrainingFailedError):
        fit(tmp_path, loop, 2, datasets=datasets)
    fit(tmp_path, loop, 3, datasets=datasets)

    assert sorted(noted(tmp_path / "seen")) == [[0, [0, 3]], [1, [1, 4]], [2, [2, 5]]]


def test_a_loop_in_the_caller_gets_everything(tmp_path):
    result = fit(tmp_path, lambda: ids_of(), 0, datasets={"train": lambda: {"id": [4, 5, 6]}})
    assert result.return_value == [4, 5, 6]


@pytest.mark.parametrize(
    ("name", "message"), [("tiny", "1 rows, too few to split among 2"), ("trian", r"one of \['tiny'\]")]
)
def test_a_shard_that_cannot_be_given_says_why(tmp_path, name, message):
    with pytest.raises(train.TrainingFailedError, match=message):
        fit(tmp_path, lambda: ids_of(name), datasets={"tiny": {"id": [1]}})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"datasets": {"a": "data.csv"}}, TypeError, r"datasets\['a'\] is 'data.csv'"),
        ({"datasets": {"a": {"x": [1, 2], "y": [1]}}}, ValueError, "differ in length"),
        ({"datasets": {"a": {"x": 3}}}, TypeError, "one value for each row"),
        ({"datasets": {"a": np.zeros((0, 3))}}, ValueError, "has no rows"),
        ({"datasets": {"a": np.ones(2)}, "dataset_config": train.DataConfig(["b"])}, ValueError, r"\['b'\]"),
    ],
)
def test_bad_data_is_refused_before_anything_is_stored(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        fit(tmp_path, lambda: None, **options)
    assert not list(tmp_path.iterdir())


def test_data_config_refuses_what_it_would_ignore():
    with pytest.raises(TypeError, match="list of names"):
        train.DataConfig("train")
    with pytest.raises(ValueError, match="execution_options"):
        train.DataConfig(execution_options=object())
    with pytest.raises(TypeError, match="never be called"):
        type("Mine", (train.DataConfig,), {"configure": lambda *_: None})

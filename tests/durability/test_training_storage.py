"""Training runs whose storage or workers misbehave."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.durability.stand_in import StandIn
from tests.support.sweeps import events_of, sweep
from trialhead._history import open_run
from trialhead._model import events as ev
from trialhead._storage import StorageError


def fit(loop, storage, workers=1, retries=0, filesystem=None):
    from trialhead.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from trialhead import train

    run_config = train.RunConfig(
        name="run",
        storage_path=storage,
        storage_filesystem=filesystem,
        failure_config=train.FailureConfig(max_failures=retries),
    )
    scaling = train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.5})
    return DataParallelTrainer(loop, scaling_config=scaling, run_config=run_config).fit()


def epochs(last, tally):
    def loop():
        from trialhead import train

        done = 0
        if saved := train.get_checkpoint():
            with saved.as_directory() as folder:
                done = int(Path(folder, "epoch").read_text())
        with open(tally, "a") as file:
            print(done, file=file)
        for epoch in range(done + 1, last + 1):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                checkpoint = train.Checkpoint.from_directory(folder)
                train.report({"epoch": epoch}, checkpoint=checkpoint, checkpoint_dir_name=f"epoch{epoch}")

    return loop


@pytest.mark.parametrize("last", [2, 3], ids=["left out", "redone"])
def test_a_checkpoint_that_someone_else_removed_is_skipped_and_not_blamed_on_us(tmp_path, capfd, last):
    fit(epochs(3, tmp_path / "tally"), tmp_path)
    shutil.rmtree(tmp_path / "run" / "epoch3")
    result = fit(epochs(last, tmp_path / "tally"), tmp_path)
    assert (tmp_path / "tally").read_text().split() == ["0", "2"]
    assert result.checkpoint.path == str(tmp_path / "run" / f"epoch{last}")
    for text in ("".join(capfd.readouterr()), str(result.why())):
        said = " ".join(text.split())
        assert "epoch3 is missing" in said and "did not delete" in said
    states = [it.state for it in open_run(tmp_path / "run").state.checkpoints.values()]
    assert states[:3] == ["present", "present", "missing"]
    assert not events_of(tmp_path / "run", ev.CheckpointDeleting)
    assert [(tmp_path / "run" / f"epoch{n}" / "epoch").read_text() for n in (1, 2)] == ["1", "2"]


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_checkpoint_never_mixes_the_files_of_two_attempts(tmp_path, request, on_s3):
    storage = request.getfixturevalue("bucket").uri if on_s3 else tmp_path

    def loop():
        import time

        from trialhead import train
        from trialhead._storage import open_storage

        rank, attempt = train.get_context().get_world_rank(), 2 if train.get_checkpoint() else 1
        if attempt == 2:
            assert train.get_checkpoint().path.endswith("/epoch1")
        for epoch in range(attempt, 3):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, f"rank{rank}-attempt{attempt}").touch()
                checkpoint = train.Checkpoint.from_directory(folder)
                if (rank, attempt, epoch) == (1, 1, 2):

                    def die_once_rank_0_has_stored(*arguments):
                        while not open_storage(storage).exists("run/epoch2/rank0-attempt1"):
                            time.sleep(0.02)
                        os._exit(1)

                    open_storage(folder).__class__.list = die_once_rank_0_has_stored
                train.report({}, checkpoint=checkpoint, checkpoint_dir_name=f"epoch{epoch}")

    with fit(loop, storage, workers=2, retries=1).checkpoint.as_directory() as folder:
        assert sorted(os.listdir(folder)) == ["rank0-attempt2", "rank1-attempt2"]
    first, leftover, second = open_run(f"{storage}/run").state.checkpoints.values()
    assert (first.state, second.state) == ("present", "present")
    assert (leftover.state, leftover.reason.kind) == ("deleted", "incomplete")


def test_throttled_writes_are_retried_without_costing_an_attempt(tmp_path):
    def throttle_twice(path):
        if "epoch2" in path and len(os.listdir(tmp_path / "refusals")) < 2:
            tempfile.mkdtemp(dir=tmp_path / "refusals")
            raise OSError("AWS Error SLOW_DOWN during PutObject operation: Please reduce your request rate.")

    (tmp_path / "refusals").mkdir()
    filesystem = StandIn(tmp_path / "store", throttle_twice)
    result = fit(epochs(3, tmp_path / "tally"), "bucket", filesystem=filesystem)
    assert (tmp_path / "tally").read_text().split() == ["0"]
    assert [
        Path(it.to_directory(tmp_path / "out"), "epoch").read_text() for it, _ in result.best_checkpoints
    ] == ["1", "2", "3"]
    notes = open_run("bucket/run", filesystem).state.notes
    assert ["SLOW_DOWN" in note.reason.message for note in notes if note.reason.kind == "storage-retry"] == [
        True
    ] * 2


@pytest.mark.parametrize("kind", ["tune", "train"])
def test_storage_that_cannot_be_written_is_named_before_any_user_code(tmp_path, kind):
    def deny(path):
        raise PermissionError("This role may only read.")

    def run(storage, filesystem=None):
        loop = epochs(1, tmp_path / "tally")
        if kind == "train":
            return fit(loop, storage, filesystem=filesystem)
        return sweep(storage, lambda config: loop(), storage_filesystem=filesystem)

    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=f"{tmp_path}/file/runs.*Not a directory"):
        run(tmp_path / "file" / "runs")
    with pytest.raises(StorageError, match=r"bucket/run.*may only read"):
        run("bucket", StandIn(tmp_path / "store", deny))
    assert not (tmp_path / "tally").exists()


def test_storage_that_workers_cannot_see_is_named_before_any_user_code(tmp_path):
    filesystem = StandIn(tmp_path / "drivers", workers_root=tmp_path / "workers")
    with pytest.raises(RuntimeError, match=r"cannot see the driver's storage at bucket/run.*shared"):
        fit(epochs(1, tmp_path / "tally"), "bucket", filesystem=filesystem)
    assert not (tmp_path / "tally").exists()

"""Ways in which a careless delete or overwrite would cost a good checkpoint."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from trialhead.train.v2.api.data_parallel_trainer import DataParallelTrainer

from trialhead import train
from trialhead._checkpoints import removal
from trialhead._driver import checkpoint_io
from trialhead._history import open_run
from trialhead._history.ledger import check_checkpoints


def fit(loop, storage, name="run", keep=None, workers=1, retries=0, **options):
    run_config = train.RunConfig(
        name=name,
        storage_path=storage,
        checkpoint_config=train.CheckpointConfig(num_to_keep=keep),
        failure_config=train.FailureConfig(max_failures=retries),
    )
    scaling = train.ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.5})
    return DataParallelTrainer(loop, scaling_config=scaling, run_config=run_config, **options).fit()


def saver():
    def save(name, file, **options):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, file).write_text(file)
            checkpoint = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint=checkpoint, checkpoint_dir_name=name, **options)

    return save


save = saver()  # A closure, so that workers need not import this module.


def entries(run):
    return [(it.checkpoint.path, it.state) for it in check_checkpoints(open_run(run), digests=True)]


def files_in(checkpoint):
    with checkpoint.as_directory() as folder:
        return sorted(os.listdir(folder))


def slowed(monkeypatch, name, before):
    work = getattr(checkpoint_io, name)
    monkeypatch.setattr(checkpoint_io, name, lambda *arguments: (before(), work(*arguments))[1])


def test_folders_that_were_there_before_the_run_are_neither_overwritten_nor_deleted(tmp_path, capfd):
    theirs = [tmp_path / "run" / name / "model" for name in ("epoch1", "epoch3")]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("from Ray")
    (tmp_path / "run" / "checkpoint_manager_snapshot.json").write_text("{}")
    fit(lambda: [save(f"epoch{n}", "model") for n in (1, 2)], tmp_path, keep=1)
    assert "does not resume from" in " ".join("".join(capfd.readouterr()).split())
    result = fit(lambda: [save(f"epoch{n}", "model") for n in (3, 4)], tmp_path, keep=1)
    assert [file.read_text() for file in theirs] == ["from Ray"] * 2
    assert result.checkpoint.path == str(tmp_path / "run" / "epoch4")


def test_a_stricter_limit_deletes_nothing_in_favour_of_a_checkpoint_that_is_gone(tmp_path):
    fit(lambda: [save(f"epoch{n}", f"model{n}") for n in (1, 2, 3)], tmp_path)
    shutil.rmtree(tmp_path / "run" / "epoch3")
    assert files_in(fit(lambda: None, tmp_path, keep=1).checkpoint) == ["model2"]
    assert entries(tmp_path / "run") == [("epoch1", "deleted"), ("epoch2", "present"), ("epoch3", "missing")]


def test_a_redone_checkpoint_is_not_mixed_with_the_lost_one_of_its_name_nor_taken_for_it(tmp_path):
    fit(lambda: [save("a", "model"), save("b", "old")], tmp_path)
    shutil.rmtree(tmp_path / "run" / "a")
    (tmp_path / "run" / "b" / "old").write_text("cut short")
    result = fit(lambda: [save("a", "model"), save("b", "new")], tmp_path)
    assert files_in(result.checkpoint) == ["new"]
    assert [state for _, state in entries(tmp_path / "run")] == ["missing", "damaged", "present", "present"]
    assert (tmp_path / "run" / "b.before-3" / "old").read_text() == "cut short"


def test_a_repeated_name_does_not_cost_the_checkpoint_inside_its_folder(tmp_path):
    fit(lambda: [save("a", "1"), save("a/best", "2"), save("a", "3")], tmp_path)
    assert [state for _, state in entries(tmp_path / "run")] == ["present"] * 3


def test_a_repeated_name_does_not_change_a_checkpoint_under_its_validation(tmp_path):
    def validate(checkpoint):
        while not (tmp_path / "go").exists():
            time.sleep(0.02)
        return {"saw": files_in(checkpoint)}

    def loop():
        save("latest", "1", validation=True)
        save("latest", "2")
        (tmp_path / "go").touch()

    result = fit(loop, tmp_path, validation_config=train.ValidationConfig(validate))
    assert result.best_checkpoints[0][1]["saw"] == ["1"]


def test_a_checkpoint_stays_where_it_is_if_the_one_that_wanted_its_name_never_came(tmp_path, monkeypatch):
    def kill_the_worker_and_wait_for_the_retry():
        os.kill(int((tmp_path / "pid").read_text()), 9)
        while not (tmp_path / "retried").exists():
            time.sleep(0.02)

    def loop():
        if saved := train.get_checkpoint():
            (tmp_path / "retried").touch()
            while not os.path.exists(tmp_path / "removed") or len(list(tmp_path.glob("run/latest*"))) > 1:
                time.sleep(0.02)
            assert os.listdir(saved.path) == ["1"]
        else:
            (tmp_path / "pid").write_text(str(os.getpid()))
            save("latest", "1")
            save("latest", "2")

    slowed(monkeypatch, "copy_stored", kill_the_worker_and_wait_for_the_retry)
    slowed(monkeypatch, "remove_stored", (tmp_path / "removed").touch)
    assert files_in(fit(loop, tmp_path, retries=1).checkpoint) == ["1"]


def test_a_slow_delete_spares_what_the_loop_writes_into_that_folder_next(tmp_path, monkeypatch):
    def loop():
        for step, name in enumerate("aba"):
            (folder := tmp_path / "run" / name).mkdir(exist_ok=True)
            (folder / f"model{step}").touch()
            checkpoint = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint, checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)

    slowed(monkeypatch, "remove_stored", lambda: time.sleep(0.3))
    assert files_in(fit(loop, tmp_path, keep=1).checkpoint) == ["model2"]


def test_registering_an_empty_folder_does_not_cost_the_last_real_checkpoint(tmp_path):
    def loop():
        save("real", "model")
        (tmp_path / "run" / "empty").mkdir()
        nothing = train.Checkpoint.from_directory(tmp_path / "run" / "empty")
        train.report({}, nothing, checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)

    fit(loop, tmp_path, keep=1)
    assert entries(tmp_path / "run") == [("real", "present"), ("empty", "present")]


def test_another_ranks_temporary_file_does_not_make_a_checkpoint_look_damaged(tmp_path):
    def upload(checkpoint, name):
        folder = tmp_path / "run" / name
        folder.mkdir(exist_ok=True)
        if train.get_context().get_world_rank() == 1:
            (folder / "shard.tmp").touch()
            time.sleep(1)
            (folder / "shard.tmp").rename(folder / "shard")
        while not os.listdir(folder):
            time.sleep(0.01)
        return train.Checkpoint.from_directory(folder)

    fit(lambda: save("a", "model", checkpoint_upload_fn=upload), tmp_path, workers=2)
    assert entries(tmp_path / "run") == [("a", "present")]


@pytest.mark.parametrize("source", ["latest", "same name", "own upload", "another run"])
def test_a_background_upload_never_deletes_a_stored_checkpoint(tmp_path, source):
    other = fit(lambda: save("a", "model"), tmp_path, name="other").checkpoint

    def loop():
        save("a", "model")
        train.report(
            {},
            other if source == "another run" else train.get_checkpoint(),
            checkpoint_dir_name="a" if source == "same name" else "b",
            checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=(lambda checkpoint, name: checkpoint) if source == "own upload" else None,
        )

    assert files_in(fit(loop, tmp_path).checkpoint) == ["model"]
    assert all((tmp_path / name / "a" / "model").exists() for name in ("run", "other"))


def test_a_source_in_a_bucket_is_copied_and_not_moved(bucket):
    source = train.Checkpoint(f"{bucket.uri}/pretrained")
    source.set_metadata({"a": 1})
    removal.remove_source(source)
    assert source.get_metadata() == {"a": 1}


def test_a_checkpoint_that_cannot_be_read_leaves_the_others_listed(tmp_path):
    fit(lambda: [save("a", "model"), save("b", "model")], tmp_path)
    (file := tmp_path / "run" / "a" / "model").unlink()
    file.symlink_to(file)
    assert entries(tmp_path / "run") == [("a", "damaged"), ("b", "present")]

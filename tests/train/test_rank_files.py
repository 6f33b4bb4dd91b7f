"""Ranks that save under the same names."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.gangs import fit, rank
from tests.support.s3 import bucket  # noqa: F401
from trialhead import train
from trialhead._history import open_run
from trialhead._history.ledger import check_checkpoints
from trialhead.train import CheckpointUploadMode as Mode


def helpers():
    def folder_of(files, metadata=None):
        folder = tempfile.mkdtemp(dir=os.getcwd())
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        checkpoint = train.Checkpoint.from_directory(folder)
        if metadata is not None:
            checkpoint.set_metadata(metadata)
        return checkpoint

    def content(folder):
        files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        return {str(it.relative_to(folder)): it.read_text() for it in files if it.name != ".metadata.json"}

    def seen(checkpoint):
        with checkpoint.as_directory() as folder:
            return content(folder)

    def copy_into_the_run(checkpoint, name):
        path = train.get_context().get_storage().build_checkpoint_path_from_name(name)
        return train.Checkpoint(shutil.copytree(checkpoint.path, path, dirs_exist_ok=True))

    return folder_of, content, seen, copy_into_the_run


folder_of, content, seen, copy_into_the_run = helpers()  # Closures: workers need not import this module.


def gang_of(size):
    return train.ScalingConfig(num_workers=size, resources_per_worker={"CPU": 0.5})


def named(checkpoint):
    return {name: text for name, text in seen(checkpoint).items() if not name.startswith(".trialhead-ranks")}


def states(run):
    return [entry.state for entry in check_checkpoints(open_run(run), digests=True)]


@pytest.mark.parametrize("how", ["disk", "s3", "async", "own upload"])
def test_each_rank_gets_its_own_back_and_equal_files_are_stored_once(tmp_path, request, how):
    storage = request.getfixturevalue("bucket").uri if how == "s3" else tmp_path
    options = {
        "async": {"checkpoint_upload_mode": Mode.ASYNC},
        "own upload": {"checkpoint_upload_fn": copy_into_the_run},
    }.get(how, {})

    def files(of):
        return {"model": "the same", "state/optimizer": f"shard {of}", "half": "odd" if of else "even"}

    def check():
        saved, everyones = train.get_checkpoint(), {f"only{of}": "mine" for of in range(3)}
        assert seen(saved) == content(saved.to_directory(f"copy{rank()}")) == files(rank()) | everyones
        assert saved.get_metadata() == {"rank": rank()}
        assert saved.filesystem.get_file_info(f"{saved.path}/half").size == len(files(rank())["half"])
        with saved.filesystem.open_input_stream(f"{saved.path}/state/optimizer") as stream:
            assert stream.read() == f"shard {rank()}".encode()
        assert saved.path == train.get_checkpoint().path

    def loop():
        if train.get_checkpoint():
            check()
            train.get_checkpoint().update_metadata({"seen": True})
            return "checked on a retry"
        train.report({}, folder_of(files(rank()) | {f"only{rank()}": "mine"}, {"rank": rank()}), **options)
        train.get_all_reported_checkpoints()
        check()
        train.report({})
        raise RuntimeError("Try again.")

    result = fit(storage, loop, gang_of(3), failure_config=train.FailureConfig(max_failures=1))

    assert result.return_value == "checked on a retry"
    assert "Try again" in open_run(f"{storage}/run").jobs()[0].attempts[0].failure.message
    assert files(0).items() <= named(result.checkpoint).items()
    assert result.checkpoint.get_metadata() == {"rank": 0, "seen": True}
    texts = list(seen(result.checkpoint).values())
    assert [texts.count(it) for it in ("the same", "odd", "shard 0", "shard 1", "shard 2")] == [1] * 5
    assert states(f"{storage}/run") == ["present"]
    assert "different files as half, state/optimizer, and all are kept" in " ".join(str(result.why()).split())


def test_a_resume_gives_own_files_only_to_a_gang_of_the_same_size(tmp_path):
    def save():
        for step in (1, 2):  # The second moves the first aside.
            train.report({}, folder_of({"shard": f"{step}/{rank()}"}), checkpoint_dir_name="latest")

    def look():
        train.report({"seen": seen(train.get_checkpoint())["shard"]})

    def seen_by(size):
        return list(fit(tmp_path, look, gang_of(size)).rank_metrics_dataframe["seen"])[-size:]

    first, _ = fit(tmp_path, save, gang_of(2)).best_checkpoints
    assert {"1/0", "1/1"} <= set(seen(first[0]).values())
    assert seen_by(3) == ["2/0"] * 3
    assert seen_by(2) == ["2/0", "2/1"]
    (tmp_path / "run/latest/.trialhead-ranks/1/shard").unlink()
    assert seen_by(2) == ["1/0", "1/1"]


def test_ranks_files_follow_a_checkpoint_that_is_reported_again_but_not_an_edited_copy(tmp_path):
    def loop():
        train.report({}, folder_of({"shard": f"of {rank()}"}))
        train.report({}, train.get_checkpoint())
        train.report({}, None if rank() else train.get_checkpoint())
        assert seen(train.get_checkpoint()) == {"shard": f"of {rank()}"}
        edited = None if rank() else shutil.copytree(train.get_checkpoint().path, "edited")
        if edited:
            Path(edited, "shard").write_text("gathered")
        train.report({}, edited and train.Checkpoint.from_directory(edited))
        assert seen(train.get_checkpoint()) == {"shard": "gathered"}

    fit(tmp_path, loop)
    assert states(tmp_path / "run") == ["present"] * 4


def test_odd_gangs_lose_nothing(tmp_path):
    def loop():
        train.report({}, folder_of({"shard": f"of {rank()}"}) if rank() else None)
        assert seen(train.get_checkpoint())["shard"] == f"of {rank() or 1}"

        clashing = [{"a": "a file", "b/c": "in a folder"}, {"a/c": "in a folder", "b": "a file"}][rank() % 2]
        train.report({}, folder_of(clashing))
        assert seen(train.get_checkpoint()) == clashing

        if rank() == 1:  # The others must not wait for its claim.
            with pytest.raises(FileNotFoundError):
                train.report({}, train.Checkpoint.from_directory("nowhere"))
        else:
            train.report({}, folder_of({"shard": f"of {rank()}"}))

        train.report({}, folder_of({"model": "the same"}, {"step": 1}))

    result = fit(tmp_path, loop, gang_of(3))
    assert sorted(os.listdir(result.checkpoint.path)) == [".metadata.json", "model"]
    assert states(tmp_path / "run") == ["present", "present", "deleted", "present"]


def test_what_an_upload_function_does_on_purpose_is_left_as_it_is(tmp_path):
    def pack(checkpoint, name):
        (folder := tmp_path / "run" / name).mkdir(exist_ok=True)
        (folder / "shard").write_text("packed into one")
        return train.Checkpoint(folder)

    def loop():
        for text in (f"of {rank()}", "the same"):
            options = {"checkpoint_dir_name": "latest", "checkpoint_upload_fn": copy_into_the_run}
            train.report({}, folder_of({"shard": text}), **options)
            assert seen(train.get_checkpoint()) == {"shard": text}
        train.report({}, folder_of({"shard": f"of {rank()}"}), checkpoint_upload_fn=pack)
        assert seen(train.get_checkpoint()) == {"shard": "packed into one"}

    assert "which is a copy of none" in " ".join(str(fit(tmp_path, loop).why()).split())


def test_ranks_that_register_different_folders_are_told(tmp_path):
    def loop():
        mine = copy_into_the_run(folder_of({"shard": "mine"}), f"rank{rank()}")
        train.report({}, mine, checkpoint_upload_mode=Mode.NO_UPLOAD)

    assert "gives no rank what is in rank1" in " ".join(str(fit(tmp_path, loop).why()).split())

import os
import shutil
import threading
import time
from pathlib import Path

import pytest

from tests.support.gangs import epochs, fit, folder_with, rank, read, save
from tests.support.polling import wait_until
from tests.support.sweeps import events_of, note_down, noted, report_saved, run_script, saved_in
from trialhead import train, tune
from trialhead._model import events as ev
from trialhead.train import CheckpointUploadMode as Mode
from trialhead.train import collective


def test_every_ranks_metrics_are_kept_and_their_files_merge(tmp_path):
    def loop():
        context = train.get_context()
        save(
            {
                "step": 1,
                "ranks": [context.get_local_rank(), context.get_world_size(), context.get_node_rank()],
            }
        )
        train.report({"step": 2, "loss": rank() + 0.5})
        return f"from rank {rank()}"

    result = fit(tmp_path, loop)

    assert result.metrics == {"step": 2, "loss": 0.5} and result.return_value == "from rank 0"
    assert [read(result.checkpoint, of_rank)["ranks"] for of_rank in (0, 1)] == [[0, 2, 0], [1, 2, 0]]
    assert list(result.rank_metrics_dataframe["loss"].dropna()) == [0.5, 1.5]
    assert train.Result.from_path(result.path).metrics == result.metrics
    assert list(Path(result.path).glob("events.out.tfevents.*"))


def test_numpy_and_torch_scalars_become_plain_numbers(tmp_path):
    def loop():
        import numpy
        import torch

        c = torch.tensor([0.25], requires_grad=True)
        train.report({"a": numpy.float32(0.5), "b": numpy.int64(3), "c": c}, folder_with({}))

    metrics = fit(tmp_path, loop, workers=1).metrics

    assert [(type(value), value) for value in metrics.values()] == [(float, 0.5), (int, 3), (float, 0.25)]
    source = """
        from trialhead import train

        result = train.Result.from_path("run")
        for metrics in (result.metrics, result.best_checkpoints[0][1]):
            assert repr(metrics) == "{'a': 0.5, 'b': 3, 'c': 0.25}", metrics
        assert "torch" not in sys.modules
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize(("given", "under"), [("./out", "cwd"), (Path("out"), "cwd"), ("~/out", "home")])
def test_a_storage_path_means_what_it_does_in_a_shell(tmp_path, monkeypatch, given, under):
    for folder in ("cwd", "home"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    result = fit(given, lambda: report_saved({"step": 1}, train.report), workers=1, name="r")

    assert result.path == str(tmp_path / under / "out" / "r")
    assert saved_in(result.checkpoint) == {"step": 1}
    assert len(list(tmp_path.rglob("out"))) == len(list(tmp_path.rglob("state.json"))) == 1


def test_report_is_a_barrier_and_every_rank_then_sees_the_checkpoint(tmp_path):
    def loop():
        for step in range(20):
            note_down(tmp_path / "steps", step)
            checkpoint = folder_with({"step": step}) if rank() == 1 else None
            train.report({}, checkpoint, checkpoint_dir_name=f"named-by-{rank()}-{step}")
            assert read(train.get_checkpoint(), of_rank=1) == {"step": step}

    result = fit(tmp_path, loop)

    assert noted(tmp_path / "steps") == sorted([*range(20)] * 2)
    assert result.checkpoint.path.endswith("/named-by-0-19")


def test_collectives_need_no_framework(tmp_path):
    def loop():
        collective.barrier()
        train.report({"got": collective.broadcast_from_rank_zero(lambda r=rank(): r + 7)()})  # noqa: B008

    assert list(fit(tmp_path, loop).rank_metrics_dataframe["got"]) == [7, 7]


def test_training_goes_on_during_an_async_upload_and_reports_stay_in_order(tmp_path):
    def loop():
        trained_on = threading.Event()

        def upload(checkpoint, name):
            assert trained_on.wait(120)
            path = train.get_context().get_storage().build_checkpoint_path_from_name(name)
            return train.Checkpoint(shutil.copytree(checkpoint.path, path, dirs_exist_ok=True))

        source = folder_with({"step": 1}, parent=tmp_path)
        train.report({"step": 1}, source, checkpoint_upload_mode=Mode.ASYNC, checkpoint_upload_fn=upload)
        train.report({"step": 2})
        assert not train.get_all_reported_checkpoints(timeout_s=0)
        trained_on.set()
        assert [each.metrics for each in train.get_all_reported_checkpoints()] == [{"step": 1}]
        assert not os.path.exists(source.path)

    result = fit(tmp_path, loop)

    assert list(result.metrics_dataframe["step"]) == [1, 2] and read(result.checkpoint, 1) == {"step": 1}


@pytest.mark.parametrize("trap", ["function returns its source", "source is the destination", "latest again"])
def test_an_async_upload_never_deletes_a_stored_checkpoint(tmp_path, trap):
    def loop():
        save({"step": 1})
        there = Path(train.get_context().get_storage().build_checkpoint_path_from_name("mine"))
        mine = train.Checkpoint(shutil.move(folder_with({"step": 2}).path, there))
        checkpoint, options = {
            "function returns its source": (
                mine,
                {"checkpoint_upload_fn": lambda checkpoint, name: checkpoint},
            ),
            "source is the destination": (mine, {"checkpoint_dir_name": "mine"}),
            "latest again": (train.get_checkpoint(), {}),
        }[trap]
        train.report({"step": 2}, checkpoint, checkpoint_upload_mode=Mode.ASYNC, **options)

    result = fit(tmp_path, loop, workers=1)

    steps = [read(checkpoint)["step"] for checkpoint, _ in result.best_checkpoints]
    assert steps == [1, 1 if trap == "latest again" else 2]
    assert not events_of(result.path, ev.CheckpointDeleting)


@pytest.mark.parametrize(("keep", "kept"), [(1, [3]), (None, [1, 2, 3])])
def test_a_repeated_folder_name_costs_no_checkpoint(tmp_path, keep, kept):
    def loop():
        for epoch in epochs(3):
            save({"epoch": epoch}, checkpoint_dir_name="latest")

    result = fit(tmp_path, loop, checkpoint_config=train.CheckpointConfig(keep))

    assert result.checkpoint.path == f"{result.path}/latest"
    assert [read(checkpoint, 1)["epoch"] for checkpoint, _ in result.best_checkpoints] == kept
    assert len(list(tmp_path.glob("run/latest*"))) == len(kept)


def test_no_upload_registers_a_folder_of_the_run_and_refuses_any_other(tmp_path):
    def loop():
        with pytest.raises(ValueError, match="build_checkpoint_path_from_name"):
            train.report({}, folder_with({}, parent=tmp_path), checkpoint_upload_mode=Mode.NO_UPLOAD)
        for step in (1, 2):
            path = train.get_context().get_storage().build_checkpoint_path_from_name("in-place")
            shutil.copytree(folder_with({"step": step}).path, path, dirs_exist_ok=True)
            train.report({"step": step}, train.Checkpoint(path), checkpoint_upload_mode=Mode.NO_UPLOAD)

    result = fit(tmp_path, loop, checkpoint_config=train.CheckpointConfig(1))

    assert [read(result.checkpoint, of_rank) for of_rank in (0, 1)] == [{"step": 2}] * 2


def test_an_upload_that_fails_in_the_background_fails_the_run(tmp_path):
    def loop():
        save({}, checkpoint_upload_mode=Mode.ASYNC, checkpoint_upload_fn=lambda checkpoint, name: 1 / 0)

    with pytest.raises(train.WorkerGroupError, match="ZeroDivisionError"):
        fit(tmp_path, loop)


def test_retention_keeps_the_best_and_the_latest(tmp_path):
    def loop():
        for acc in (0.2, 0.9, 0.5, 0.4):
            save({"acc": acc})

    result = fit(tmp_path, loop, checkpoint_config=train.CheckpointConfig(1, "acc"))

    assert (
        read(result.checkpoint)["acc"] == 0.4 and read(result.get_best_checkpoint("acc", "max"))["acc"] == 0.9
    )
    assert len(list(tmp_path.glob("run/checkpoint_*"))) == 2
    facts = [event.reason.facts for event in events_of(result.path, ev.CheckpointDeleting)]
    assert [(each["num_to_keep"], each["score"]) for each in facts] == [(1, 0.2), (1, 0.5)]


def test_an_object_among_a_validations_metrics_comes_back(tmp_path):
    validation = train.ValidationConfig(lambda checkpoint: {"plot": Path("roc.png")})

    result = fit(tmp_path, lambda: save({}, validation=True), workers=1, validation=validation)

    assert (
        result.metrics == train.Result.from_path(result.path, trust=True).metrics == {"plot": Path("roc.png")}
    )


def test_validation_runs_apart_and_ranks_the_checkpoints_again(tmp_path):
    def validate(checkpoint, scale, offset):
        wait_until((tmp_path / "all reported").exists)
        return {"val": read(checkpoint)["true"] * scale + offset}

    def loop():
        for true in (1, 9, 2):
            save({"true": true}, validation=train.ValidationTaskConfig(fn_kwargs={"offset": 1}))
        pending = train.get_all_reported_checkpoints(train.CheckpointConsistencyMode.COMMITTED)
        collective.barrier()
        (tmp_path / "all reported").touch()
        return [each.status.name for each in pending], [
            each.metrics for each in train.get_all_reported_checkpoints()
        ]

    validation = train.ValidationConfig(validate, train.ValidationTaskConfig({"scale": 10, "offset": 0}))
    kept = train.CheckpointConfig(1, "val", "max")
    result = fit(tmp_path, loop, validation=validation, checkpoint_config=kept)

    assert result.return_value == (
        ["PENDING_VALIDATION"] * 3,
        [{"true": 9, "val": 91}, {"true": 2, "val": 21}],
    )


def test_a_validation_that_fails_or_hangs_costs_only_itself(tmp_path):
    def loop():
        save({}, validation=train.ValidationTaskConfig({"hang": False}))
        save({}, validation=train.ValidationTaskConfig({"hang": True}, timeout_s=0.2))
        return [each.status.name for each in train.get_all_reported_checkpoints()]

    validation = train.ValidationConfig(lambda checkpoint, hang: time.sleep(600) if hang else 1 / 0)
    assert fit(tmp_path, loop, validation=validation).return_value == [
        "VALIDATION_FAILED",
        "VALIDATION_TIMEOUT",
    ]


def test_waiting_for_a_validation_that_needs_the_workers_own_cpus_is_refused(tmp_path):
    def loop():
        save({}, validation=True)
        with pytest.raises(RuntimeError, match="that the waiting workers hold"):
            train.get_all_reported_checkpoints()

    validation = train.ValidationConfig(lambda checkpoint: {"val": 1}, ray_remote_kwargs={"num_cpus": 1})
    assert fit(tmp_path, loop, validation=validation).metrics == {"val": 1}


def test_callbacks_hear_reports_and_failures_by_rank(tmp_path):
    heard = []

    class Listener(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            heard.append((run_context.get_run_config().name, metrics, read(checkpoint)))

        def after_exception(self, run_context, worker_exceptions):
            heard.append({rank: isinstance(error, KeyError) for rank, error in worker_exceptions.items()})

    def loop():
        for _ in epochs(1):
            save({"epoch": 1, "rank": rank()})
            if rank() == 1:
                raise KeyError("once")
            time.sleep(600)

    fit(tmp_path, loop, callbacks=[Listener()], failure_config=train.FailureConfig(1))

    by_rank = [{"epoch": 1, "rank": 0}, {"epoch": 1, "rank": 1}]
    assert heard == [("run", by_rank, by_rank[0]), {1: True}]


def test_zero_workers_runs_in_the_caller_and_stores_nothing(tmp_path):
    def loop():
        collective.barrier()
        train.report({"process": os.getpid(), "world": train.get_context().get_world_size()})

    assert fit(tmp_path, loop, workers=0).metrics == {"process": os.getpid(), "world": 1}
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("attempt", "error"),
    [
        (lambda: train.ScalingConfig(trainer_resources={"CPU": 1}), DeprecationWarning),
        (lambda: train.RunConfig(stop={"a": 1}), DeprecationWarning),
        (lambda: train.RunConfig(verbose=0), DeprecationWarning),
        (lambda: train.FailureConfig(fail_fast=True), DeprecationWarning),
        (lambda: train.CheckpointConfig(checkpoint_frequency=1), DeprecationWarning),
        (lambda: train.DataParallelTrainer(print, resume_from_checkpoint="x"), DeprecationWarning),
        (lambda: train.DataParallelTrainer.restore("x"), DeprecationWarning),
        (lambda: train.ScalingConfig(resources_per_worker={"GPU": 1}), ValueError),
        (lambda: train.ScalingConfig(num_workers=(3, 2)), ValueError),
        (lambda: train.RunConfig(failure_config=tune.FailureConfig()), ValueError),
        (lambda: train.RunConfig(callbacks=[tune.Callback()]), ValueError),
        (lambda: train.DataParallelTrainer(lambda a, b: None), ValueError),
        (lambda: train.report({}), RuntimeError),
    ],
)
def test_what_ray_refuses_is_refused_in_the_same_way(attempt, error):
    with pytest.raises(error):
        attempt()

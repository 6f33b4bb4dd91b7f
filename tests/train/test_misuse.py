"""Slips that people make in a training loop. None may hang, or pass for success."""

import contextlib
import datetime
import logging
import os
import shutil
import signal
import sys
import threading
import time

import pytest

from tests.support.gangs import epochs, fit, folder_with, rank, read, save
from tests.support.sweeps import events_of
from trialhead import train
from trialhead._model import events as ev
from trialhead.train import CheckpointUploadMode as Mode


def in_run(name):
    return train.get_context().get_storage().build_checkpoint_path_from_name(name)


def warnings_of(result):
    return "\n".join(n.reason.message for n in events_of(result.path, ev.Noted) if n.severity == "warning")


def test_a_folder_that_loses_files_before_its_async_upload_is_never_stored_in_part(tmp_path):
    def loop():
        removed = threading.Event()

        def hold_up_the_queue(checkpoint, name):
            assert removed.wait(120)
            return train.Checkpoint(shutil.copytree(checkpoint.path, in_run(name)))

        save({"step": 1}, checkpoint_upload_mode=Mode.ASYNC, checkpoint_upload_fn=hold_up_the_queue)
        second = folder_with({"step": 2})
        train.report({"step": 2}, second, checkpoint_upload_mode=Mode.ASYNC)
        os.remove(os.path.join(second.path, "rank0.json"))
        removed.set()

    with pytest.raises(train.WorkerGroupError, match=r"before its ASYNC upload.*mkdtemp"):
        fit(tmp_path, loop, workers=1)
    assert read(train.Result.from_path(tmp_path / "run").checkpoint) == {"step": 1}


def test_a_clean_exit_does_not_hide_a_failed_upload(tmp_path):
    def loop():
        save({}, checkpoint_upload_mode=Mode.ASYNC, checkpoint_upload_fn=lambda checkpoint, name: 1 / 0)
        sys.exit()

    with pytest.raises(train.WorkerGroupError, match="ZeroDivisionError"):
        fit(tmp_path, loop, workers=1)


@pytest.mark.parametrize("by_function", [False, True])
def test_a_checkpoint_that_was_never_written_is_refused(tmp_path, by_function):
    def loop():
        if by_function:
            save({}, checkpoint_upload_fn=lambda checkpoint, name: train.Checkpoint(in_run(name)))
        else:
            train.report({}, train.Checkpoint(in_run("typo")), checkpoint_upload_mode=Mode.NO_UPLOAD)

    with pytest.raises(train.WorkerGroupError, match="nothing is there"):
        fit(tmp_path, loop, workers=1)


def test_a_report_that_is_dropped_behind_a_ranks_back_is_warned_of(tmp_path):
    def loop():
        save({"step": 1})
        save({"step": 2}, checkpoint_upload_fn=lambda checkpoint, name: train.Checkpoint(in_run(name)))
        with contextlib.suppress(ZeroDivisionError):
            save({"step": 3}, checkpoint_upload_fn=(lambda checkpoint, name: 1 / 0) if rank() else None)

    result = fit(tmp_path, loop, checkpoint_config=train.CheckpointConfig(1))

    assert read(result.checkpoint) == result.metrics == {"step": 1}
    assert warnings_of(result).count("is dropped") == 2


def test_checkpoints_named_one_inside_another_all_stay_whole(tmp_path):
    def loop():
        for step, name in enumerate(["a/b", "a", "a", "a/c"]):
            save({"step": step}, checkpoint_dir_name=name)

    result = fit(tmp_path, loop)

    assert [read(checkpoint)["step"] for checkpoint, _ in result.best_checkpoints] == [0, 1, 2, 3]
    assert "a and a/b" in warnings_of(result)


def test_a_rank_without_metrics_does_not_cost_the_others_theirs(tmp_path):
    result = fit(tmp_path, lambda: train.report({"a": 1} if rank() else None))
    assert list(result.rank_metrics_dataframe["a"].dropna()) == [1]


def test_a_handler_that_exits_on_sigterm_has_not_finished_the_training(tmp_path):
    def loop():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        for epoch in epochs(3):
            save({"epoch": epoch})
            if epoch == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    assert fit(tmp_path, loop, workers=1).metrics == {"epoch": 3}


def test_waiting_for_a_validation_whose_trainer_needs_the_workers_cpus_is_refused(tmp_path):
    def loop():
        save({}, validation=True)
        with pytest.raises(RuntimeError, match="that the waiting workers hold"):
            train.get_all_reported_checkpoints()

    validation = train.ValidationConfig(lambda c: {"val": fit(tmp_path, lambda: 7, 1, name="v").return_value})
    assert fit(tmp_path, loop, validation=validation).metrics == {"val": 7}


def test_a_validation_that_times_out_is_warned_of(tmp_path):
    task = train.ValidationTaskConfig(timeout_s=datetime.timedelta(seconds=0.1))
    validation = train.ValidationConfig(lambda checkpoint: time.sleep(600), task)
    result = fit(tmp_path, lambda: save({}, validation=True), validation=validation)
    assert "timeout_s=0.1" in warnings_of(result)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("hook", ["after_report", "after_exception"])
def test_a_callback_that_raises_ends_the_run_as_a_controller_error(tmp_path, hook, workers):
    callback = type("Broken", (train.UserCallback,), {hook: lambda self, **arguments: {}["accuracy"]})()

    with pytest.raises(train.ControllerError, match="KeyError: 'accuracy'") as raised:
        fit(
            tmp_path,
            lambda: train.report({}) or 1 / 0,
            workers,
            callbacks=[callback],
            failure_config=train.FailureConfig(-1),
        )
    assert isinstance(raised.value.controller_failure, KeyError)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: train.ScalingConfig(label_selector="gpu"), "label_selector is 'gpu'"),
        (lambda: train.RunConfig(worker_runtime_env="A=1"), "worker_runtime_env is 'A=1'"),
        (lambda: train.ValidationConfig(print, ray_remote_kwargs=3), "ray_remote_kwargs is 3"),
        (lambda: train.DataParallelTrainer(lambda: None, datasets=[1]), r"datasets is \[1\]"),
        (lambda: type("Mine", (train.BackendConfig,), {"backend_cls": object}), "would never be used"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_named(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt()


def test_a_log_level_may_be_a_number_or_in_lower_case():
    assert train.LoggingConfig(logging.DEBUG) == train.LoggingConfig("debug") == train.LoggingConfig("DEBUG")

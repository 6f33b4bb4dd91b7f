import multiprocessing
import os
import shutil
import signal
import threading
import time

import pytest
from msgspec.structs import replace

from tests.support.gangs import epochs, fit, rank, read, save
from tests.support.polling import wait_until
from tests.support.sweeps import events_of, is_gone, note_down, noted, start_script, wait_until_gone
from trialhead import train
from trialhead._core.pool import Pool
from trialhead._history import open_run
from trialhead._model import events as ev
from trialhead._model.errors import InfeasibleRequestError
from trialhead._setup import init
from trialhead.train import collective


def failures_of(folder):
    return open_run(folder / "run").state.jobs["train"].failures


def test_ranks_that_report_unevenly_fail_at_once_with_the_line(tmp_path):
    def loop():
        note_down(tmp_path / "pids", os.getpid())
        for step in range(3 if rank() == 0 else 1):
            train.report({"step": step})

    with pytest.raises(train.WorkerGroupError) as raised:
        fit(tmp_path, loop, failure_config=train.FailureConfig(-1))

    line = f"{__file__}:{loop.__code__.co_firstlineno + 3}"
    said = ("rank 0 waits in report 2", line, "rank 1 ended after 1 report", "must report equally often")
    assert all(part in str(raised.value) for part in said)
    assert all(map(is_gone, noted(tmp_path / "pids")))


def test_ranks_in_different_calls_fail_at_once(tmp_path):
    with pytest.raises(train.WorkerGroupError, match=r"rank 1 waits in barrier 1"):
        fit(tmp_path, lambda: collective.barrier() if rank() else train.report({}))


def test_a_late_rank_gets_a_warning_with_its_stack_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_WARN_INTERVAL_S", "0.2")

    def slow_data_loading():
        wait_until(lambda: any(note.reason.facts["stacks"] for note in events_of(tmp_path / "run", ev.Noted)))

    def loop():
        if rank() == 1:
            slow_data_loading()
        train.report({"step": 1})

    assert fit(tmp_path, loop).metrics == {"step": 1}
    warnings = "".join(note.reason.message for note in events_of(tmp_path / "run", ev.Noted))
    assert "rank 0 waits in report 1" in warnings and "in slow_data_loading" in warnings


def test_a_rank_can_be_given_a_limit_on_being_late(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_COLLECTIVE_TIMEOUT_S", "0.2")
    with pytest.raises(train.WorkerGroupError, match="for rank 1.*RAY_TRAIN_COLLECTIVE_TIMEOUT_S"):  # noqa: RUF043
        fit(tmp_path, lambda: time.sleep(600) if rank() else train.report({}))


def test_an_error_is_not_retried_by_default(tmp_path):
    def loop():
        for epoch in epochs(5):
            save({"epoch": epoch})
            if epoch == 2 and rank() == 1:
                raise ValueError("bad batch")

    with pytest.raises(
        train.WorkerGroupError, match=r"(?s)Rank 1 failed first.*ValueError: bad batch"
    ) as raised:
        fit(tmp_path, loop)

    assert isinstance(raised.value.worker_failures[1], ValueError)
    assert len(events_of(tmp_path / "run", ev.AttemptStarted)) == 1


def preempted_after(*doomed):
    def loop():
        todo = epochs(5)
        for epoch in todo:
            save({"epoch": epoch, "first": todo[0]})
            if epoch in doomed and rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                os.kill(os.getpid(), signal.SIGKILL)

    return loop


def test_preemptions_have_a_budget_of_their_own(tmp_path):
    result = fit(tmp_path, preempted_after(2, 4))
    assert list(result.metrics_dataframe["epoch"]) == [1, 2, 3, 4, 5] and failures_of(tmp_path) == {
        "preemption": 2
    }
    assert list(result.metrics_dataframe["first"]) == [1, 1, 3, 3, 5]

    with pytest.raises(train.PreemptionError, match="max_preemption_failures=1") as raised:
        fit(
            tmp_path,
            preempted_after(2, 4),
            name="b",
            failure_config=train.FailureConfig(max_preemption_failures=1),
        )
    assert raised.value.preemption_info.preempted_ranks == [1]


def test_all_ranks_hear_of_a_notice_together_and_restart_once_they_have_saved(tmp_path):
    def loop():
        if train.get_checkpoint():
            return [read(train.get_checkpoint(), of_rank) for of_rank in (0, 1)]
        for step in range(100_000):
            if step == 3 and rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if notice := train.get_preemption_info():
                save({"step": step, "ranks": notice.preempted_ranks})
                time.sleep(600)
            train.report({"step": step})
        return None

    first, second = fit(tmp_path, loop).return_value
    assert first == second and first["ranks"] == [1] and failures_of(tmp_path) == {"preemption": 1}


def test_an_earlier_background_upload_does_not_cut_off_the_save_that_a_notice_calls_for(tmp_path):
    def loop():
        if train.get_checkpoint():
            return read(train.get_checkpoint())
        noticed = threading.Event()

        def upload(checkpoint, name):
            assert noticed.wait(120)
            path = train.get_context().get_storage().build_checkpoint_path_from_name(name)
            return train.Checkpoint(shutil.copytree(checkpoint.path, path))

        mode = train.CheckpointUploadMode.ASYNC
        save({"step": 1}, checkpoint_upload_mode=mode, checkpoint_upload_fn=upload)
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(train.get_preemption_info)
        noticed.set()
        train.get_all_reported_checkpoints()
        return save({"step": 2})

    assert fit(tmp_path, loop, workers=1).return_value == {"step": 2}


def test_a_notice_restarts_a_gang_that_never_saves_after_the_grace(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_PREEMPTION_GRACE_S", "0.2")

    def loop():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    with pytest.raises(train.PreemptionError) as raised:
        fit(tmp_path, loop, workers=1, failure_config=train.FailureConfig(max_preemption_failures=0))
    assert raised.value.drain_timed_out


def test_terminating_a_workers_own_child_is_no_preemption(tmp_path):
    def loop():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join()
        save({"code": child.exitcode})

    assert fit(tmp_path, loop).metrics == {"code": -signal.SIGTERM} and not failures_of(tmp_path)


@pytest.mark.parametrize(("limit", "attempts"), [(-1, 3), (1, 2)])
def test_workers_that_cannot_start_use_the_controllers_budget(tmp_path, limit, attempts):
    class LoadsBadly:
        def __reduce__(self):
            return __import__, ("not_on_the_workers",)

    data = LoadsBadly()
    with pytest.raises(train.ControllerError, match="not_on_the_workers"):
        fit(tmp_path, lambda: data, failure_config=train.FailureConfig(controller_failure_limit=limit))
    assert len(events_of(tmp_path / "run", ev.AttemptStarted)) == attempts


def test_the_same_name_resumes_and_says_so_and_a_new_name_starts_afresh(tmp_path, capfd):
    def run_to(last, name):
        def loop():
            todo = list(epochs(last))
            print("The loop has begun.")
            for epoch in todo:
                save({"epoch": epoch}, checkpoint_dir_name=f"epoch-{epoch}")
            return todo

        return fit(tmp_path, loop, name=name).return_value, capfd.readouterr().out

    assert run_to(3, "a")[0] == [1, 2, 3]
    done, printed = run_to(5, "a")
    assert (
        done == [4, 5]
        and printed.count("Resuming a from epoch-3") == 1
        and "new name starts afresh" in printed
    )
    assert printed.index("Resuming a") < printed.index("The loop has begun.")
    done, printed = run_to(5, "b")
    assert done == [1, 2, 3, 4, 5] and "Resuming" not in printed


def test_a_gang_takes_as_many_workers_as_fit_and_never_waits_for_too_many(tmp_path):
    assert fit(tmp_path, lambda: train.get_context().get_world_size(), workers=(1, 5)).return_value == 2
    with pytest.raises(InfeasibleRequestError, match=r"3 CPU, and this machine has 2 CPU"):
        fit(tmp_path, lambda: None, workers=(3, 5))


def test_an_elastic_gang_grows_at_its_next_checkpoint_and_at_no_charge(tmp_path, monkeypatch):
    engine = init.create_engine()
    books = engine.allocator
    monkeypatch.setattr(init, "create_engine", lambda: engine)

    class AddOneCpu(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if metrics[0]["epoch"] == 2:
                (node,) = engine.nodes()
                books._nodes = (replace(node, resources={**node.resources, "CPU": 3}),)
                books._pool = Pool(books._nodes, [s for _, slots in books._held.values() for s in slots])

    def loop():
        for epoch in epochs(10_000):
            save({"epoch": epoch, "workers": (workers := train.get_context().get_world_size())})
            if workers == 3:
                return

    scaling = train.ScalingConfig(num_workers=(1, 4), elastic_resize_monitor_interval_s=0)
    rows = fit(tmp_path, loop, scaling, callbacks=[AddOneCpu()]).metrics_dataframe

    assert list(rows["epoch"]) == list(range(1, len(rows) + 1)) and not failures_of(tmp_path)
    assert list(rows["workers"]) == [2] * (len(rows) - 1) + [3]


@pytest.mark.parametrize(
    ("signum", "status"), [(signal.SIGINT, -2), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_signalled_driver_leaves_no_rank_and_resumes_by_name(tmp_path, signum, status):
    source = """
        from tests.support.gangs import *

        def loop(log=os.path.abspath("pids")):
            save({"epoch": 1})
            note_down(log, os.getpid())
            time.sleep(300)

        trialhead.init(num_cpus=2)
        fit(".", lambda: loop())
    """
    driver = start_script(tmp_path, source, env={"TRIALHEAD_PREEMPTION_GRACE_S": "0.1"})
    wait_until(lambda: len(noted(tmp_path / "pids")) == 2)
    driver.send_signal(signum)

    assert driver.wait(60) == status
    wait_until_gone(noted(tmp_path / "pids"))
    assert fit(tmp_path, lambda: list(epochs(2))).return_value == [2]

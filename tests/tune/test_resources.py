import os
import time

import pytest

import trialhead
from tests.support.polling import wait_until
from tests.support.sweeps import events_of, note_down, noted, run_script, sweep
from trialhead import tune
from trialhead._history import open_run
from trialhead._model import events as ev
from trialhead._model.errors import InfeasibleRequestError


def most_at_once(run):
    running = most = 0
    for event in events_of(run, (ev.AttemptStarted, ev.AttemptEnded)):
        running += 1 if isinstance(event, ev.AttemptStarted) else -1
        most = max(most, running)
    return most


@pytest.mark.parametrize(
    ("request_", "facts"),
    [({"cpu": 3}, ("CPU", 3, 2)), ({"gpu": 1}, ("GPU", 1, 0)), ({"licence": 1}, ("licence", 1, 0))],
)
def test_a_request_that_can_never_fit_raises_before_any_trial(tmp_path, request_, facts):
    trainable = tune.with_resources(lambda config: note_down(tmp_path / "called", 1), request_)
    with pytest.raises(InfeasibleRequestError) as raised:
        sweep(tmp_path, trainable, num_samples=4)

    error, (name, asked, present) = raised.value, facts
    assert (error.resource, error.asked, error.present) == facts
    assert f"{asked} {name}" in str(error) and f"{present} {name}" in str(error)
    assert not noted(tmp_path / "called")


@pytest.mark.parametrize(
    ("request_", "at_once"),
    [
        ({"cpu": 0.2}, 10),
        ({"cpu": 0.1, "licence": 1}, 3),
        ({"memory": 4e9}, 2),
        (tune.PlacementGroupFactory([{"CPU": 0.5}, {"CPU": 1}]), 1),
    ],
)
def test_every_kind_of_resource_limits_how_many_run(tmp_path, machine, request_, at_once):
    machine(num_cpus=2, memory=8e9, resources={"licence": 3})
    assert trialhead.cluster_resources() == {"CPU": 2, "memory": 8e9, "licence": 3}

    sweep(tmp_path, tune.with_resources(lambda config: 1, request_), num_samples=12)

    assert most_at_once(tmp_path / "run") == at_once


@pytest.mark.parametrize(("share", "seen"), [(1, ["4", "6"]), (0.5, ["4", "4", "6", "6"]), (0, ["", ""])])
def test_each_trial_sees_only_its_own_gpu(tmp_path, machine, monkeypatch, share, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    machine(num_cpus=2, num_gpus=2)

    def objective(config):
        note_down(tmp_path / "seen", os.environ["CUDA_VISIBLE_DEVICES"])
        wait_until(lambda: len(noted(tmp_path / "seen")) == len(seen))

    sweep(tmp_path, tune.with_resources(objective, {"cpu": 0.5, "gpu": share}), num_samples=len(seen))

    assert sorted(noted(tmp_path / "seen")) == seen and os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"


def test_thread_pools_follow_the_trials_cpus_even_after_the_driver_has_used_its_own(tmp_path, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    source = """
        import numpy, threadpoolctl, torch

        def objective(config):
            pools = threadpoolctl.threadpool_info()
            blas = [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]
            threads = [os.environ.get("OMP_NUM_THREADS"), torch.get_num_threads(), max(blas)]
            return {"threads": threads, "sum": torch.ones(5_000_000).sum().item()}

        torch.set_num_threads(2)
        before = objective({})
        trialhead.init(num_cpus=2)
        trainable = tune.with_resources(objective, lambda config: {"cpu": config["cpus"]})
        results = sweep(".", trainable, {"cpus": tune.grid_search([1, 2, 2])})
        assert [r.metrics["threads"] for r in results] == [["1", 1, 1], ["2", 2, 2], ["2", 2, 2]], results
        assert {r.metrics["sum"] for r in results} == {before["sum"]} and objective({}) == before
    """
    run_script(tmp_path, source)


def test_a_thread_count_that_the_user_exported_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert sweep(tmp_path, lambda config: {"n": os.environ["OMP_NUM_THREADS"]})[0].metrics["n"] == "2"


def test_a_library_that_one_trial_had_to_import_is_warm_for_later_ones(tmp_path):
    source = """
        def objective(config):
            warm = "numpy" in sys.modules
            __import__("num" + "py")
            return {"warm": warm}

        results = sweep(".", objective, num_samples=3, max_concurrent_trials=1)
        assert [result.metrics["warm"] for result in results] == [False, True, True]
    """
    run_script(tmp_path, source, env={"TRIALHEAD_START_METHOD": "fork"})


def test_under_memory_pressure_one_trial_gives_way_and_all_finish(tmp_path, machine):
    machine(num_cpus=2, memory=350e6)

    def objective(config):
        held = b"x" * 200_000_000
        wait_until(lambda: events_of(tmp_path / "run", ev.JobRequeued))
        return {"size": len(held)}

    results = sweep(tmp_path, objective, num_samples=2)

    assert not results.errors and [result.metrics["size"] for result in results] == [200_000_000] * 2
    (requeue,) = events_of(tmp_path / "run", ev.JobRequeued)
    assert requeue.charged == "memory" and requeue.reason.facts["limit"] == 350e6
    assert all("worker" not in job.failures for job in open_run(tmp_path / "run").jobs())


def test_a_trial_whose_children_do_not_fit_alone_fails_with_the_numbers(tmp_path, machine):
    machine(memory=150e6)

    def objective(config):
        os.fork()
        held = b"x" * 100_000_000
        time.sleep(600)
        return len(held)

    result = sweep(tmp_path, objective, failure_config=tune.FailureConfig(-1))[0]

    assert result.stop_reason.kind == "out-of-memory"
    assert "running alone" in str(result.error) and "limit is 150 MB" in str(result.error)


def test_passing_a_memory_request_only_warns(tmp_path):
    def objective(config):
        held = b"x" * 100_000_000
        wait_until(lambda: events_of(tmp_path / "run", ev.Noted))
        return len(held)

    assert not sweep(tmp_path, tune.with_resources(objective, {"memory": 50e6})).errors
    assert "more than the 50 MB" in events_of(tmp_path / "run", ev.Noted)[0].reason.message


def test_runtime_env_reaches_trials_on_one_machine(tmp_path, machine):
    (tmp_path / "from_working_dir.py").write_text("VALUE = 3")
    machine(runtime_env={"env_vars": {"COLOUR": "red"}, "working_dir": str(tmp_path)})

    result = sweep(
        tmp_path, lambda config: {"seen": (os.environ["COLOUR"], __import__("from_working_dir").VALUE)}
    )[0]

    assert result.metrics["seen"] == ("red", 3) and "COLOUR" not in os.environ

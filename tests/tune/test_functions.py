import os
import random
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.support.sweeps import events_of, report_saved, run_script, saved_in, sweep
from trialhead import train, tune
from trialhead._model import events as ev


def test_each_trial_has_a_fresh_process_and_its_files(tmp_path):
    def objective(config):
        return {"loss": (config["x"] - 2) ** 2, "process": os.getpid(), "cwd": os.getcwd()}

    results = sweep(tmp_path, objective, {"x": tune.uniform(-5, 5)}, num_samples=100)

    assert len({result.metrics["process"] for result in results}) == 100
    for result in results:
        assert result.metrics["loss"] == (result.config["x"] - 2) ** 2
        assert result.metrics["cwd"] == result.path
        assert {"params.json", "params.pkl", "result.json", "progress.csv"} < set(os.listdir(result.path))
        assert result.stop_reason.kind == "finished"


def test_a_short_script_loads_no_heavy_library(tmp_path):
    source = """
        results = sweep(".", lambda config: {"x": config["x"]}, {"x": tune.uniform(0, 1)})
        assert results[0].metrics["x"] < 1
        heavy = {"numpy", "pandas", "scipy", "pyarrow", "rich", "typer", "torch", "ray", "sklearn", "asyncio"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    run_script(tmp_path, source)


def test_the_driver_is_imported_only_after_fit_has_started_the_template(tmp_path):
    source = """
        tune.Tuner(lambda config: None, tune_config=tune.TuneConfig(), run_config=tune.RunConfig())
        assert "trialhead._driver.loop" not in sys.modules
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("value", [0, 0.0, 2.5])
def test_a_returned_number_is_the_default_metric_even_if_it_is_zero(tmp_path, value):
    assert sweep(tmp_path, lambda config: value, mode="max").get_best_result().metrics["_metric"] == value


def test_a_generator_reports_what_it_yields(tmp_path):
    def objective(config):
        for step in range(5):
            yield {"step": step, "timesteps_this_iter": 10}

    result = sweep(tmp_path, objective, stop={"timesteps_total": 30})[0]

    assert list(result.metrics_dataframe["timesteps_total"]) == [10, 20, 30]
    assert result.stop_reason.facts == {"key": "timesteps_total", "value": 30, "limit": 30}


def test_a_stopped_function_runs_its_finally_blocks_and_no_further_step(tmp_path):
    def objective(config):
        try:
            for step in range(1, 10):
                Path(tmp_path, "step").write_text(str(step))
                try:
                    tune.report({"step": step})
                except Exception:
                    continue
        finally:
            Path(tmp_path, "cleaned").touch()

    result = sweep(tmp_path, objective, stop=lambda trial_id, result: result["step"] == 3)[0]

    assert (tmp_path / "step").read_text() == "3" and (tmp_path / "cleaned").exists()
    assert result.error is None and result.stop_reason.kind == "stopper"


def test_numpy_and_torch_scalars_become_plain_numbers(tmp_path):
    def objective(config):
        import numpy
        import torch

        c = torch.tensor([0.25], requires_grad=True)
        arrays = {"array": numpy.arange(3), "image": torch.ones(3, 32, 32, dtype=torch.bfloat16) * c}
        tune.report({"a": numpy.float32(0.5), "b": numpy.int64(3), "c": c, **arrays})
        with pytest.raises(ValueError, match=r"shape \(2,\)"):
            tune.report({"a": torch.zeros(2).to_sparse()})

    result = sweep(tmp_path, objective)[0]

    assert result.error is None and result.metrics["array"].tolist() == [0, 1, 2]
    assert result.metrics["image"].tolist() == [[[0.25] * 32] * 32] * 3
    assert [type(result.metrics[key]) for key in "abc"] == [float, int, float]
    source = """
        metrics = tune.Tuner.restore("run", lambda config: None).get_results()[0].metrics
        assert repr([metrics[key] for key in "abc"]) == "[0.5, 3, 0.25]"
        assert "torch" not in sys.modules
    """
    run_script(tmp_path, source)


def test_objects_pass_through_configs_and_metrics(tmp_path):
    class Model:
        def __init__(self, size):
            self.size = size

    results = sweep(tmp_path, lambda config: {"model": config["kind"](3)}, {"kind": tune.choice([Model])})

    assert results[0].config["kind"] is Model and results[0].metrics["model"].size == 3


@pytest.mark.parametrize("library", [tune, train])
def test_train_report_works_in_a_trial_as_tune_report_does(tmp_path, library):
    report, get_checkpoint = library.report, library.get_checkpoint

    def objective(config):
        start = saved_in(get_checkpoint()).get("step", 0)
        for step in range(start + 1, 4):
            report_saved({"step": step, "start": start}, report)
            if step == 2:
                raise RuntimeError("once")

    result = sweep(tmp_path, objective, failure_config=tune.FailureConfig(1))[0]

    assert result.error is None and list(result.metrics_dataframe["start"]) == [0, 0, 2]
    assert list(result.metrics_dataframe["training_iteration"]) == [1, 2, 3]
    assert [saved_in(checkpoint) for checkpoint, _ in result.best_checkpoints] == [
        {"step": step, "start": start} for step, start in [(1, 0), (2, 0), (3, 2)]
    ]
    assert saved_in(result.checkpoint) == {"step": 3, "start": 2}
    assert result.checkpoint.path.endswith("checkpoint_000002")


def test_a_large_captured_array_is_shared_not_stored(tmp_path):
    import numpy

    ones = numpy.ones(15_000_000)

    def objective(config):
        total = ones.sum()
        ones[:10] = 5  # No other trial may see this.
        return {"sum": total, "copied": ones.flags.owndata}

    results = sweep(tmp_path, objective, {"x": tune.grid_search(range(4))})

    assert [(r.metrics["sum"], r.metrics["copied"]) for r in results] == [(15_000_000, False)] * 4
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 5e6


def test_a_trial_sees_the_path_and_environment_of_its_own_fit(tmp_path, monkeypatch):
    sweep(tmp_path, lambda config: 1, name="first")
    (tmp_path / "added_later.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MODE", "b")

    def objective(config):
        import added_later

        return {"value": added_later.VALUE, "mode": os.environ["MODE"]}

    metrics = sweep(tmp_path, objective)[0].metrics
    assert (metrics["value"], metrics["mode"]) == (7, "b")


def test_a_relative_path_that_exists_where_the_user_launched_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.txt").write_text("5")

    def objective(config):
        return {"text": Path("data.txt").read_text()}

    error = sweep(tmp_path, objective)[0].error
    assert isinstance(error, FileNotFoundError)
    assert all(
        part in str(error) for part in ("own folder", f"{tmp_path}/data.txt", "RAY_CHDIR_TO_TRIAL_DIR=0")
    )

    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    assert sweep(tmp_path, objective, name="stays")[0].metrics["text"] == "5"


@pytest.mark.parametrize(("given", "under"), [("./out", "cwd"), (Path("out"), "cwd"), ("~/out", "home")])
def test_a_storage_path_means_what_it_does_in_a_shell(tmp_path, monkeypatch, given, under):
    for folder in ("cwd", "home"):
        (tmp_path / folder).mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    result = sweep(given, lambda config: report_saved({"step": 1}), name="r")[0]

    assert Path(result.path).parent == tmp_path / under / "out" / "r"
    assert saved_in(result.checkpoint) == {"step": 1}
    assert len(list(tmp_path.rglob("state.json"))) == 1


def test_a_seed_fixes_configs_and_each_trials_own_generators(tmp_path):
    import numpy

    random.random(), numpy.random.random()

    def objective(config):
        return {"python": random.random(), "numpy": numpy.random.random()}

    def draws(name, **settings):
        results = sweep(tmp_path, objective, {"x": tune.uniform(0, 1)}, name=name, num_samples=6, **settings)
        return [(r.config["x"], r.metrics["python"], r.metrics["numpy"]) for r in results]

    runs = [draws("a", seed=7, max_concurrent_trials=1), draws("b", seed=8), draws("c"), draws("d")]

    assert draws("e", seed=7, max_concurrent_trials=2) == runs[0]
    assert len({value for run in runs for trial in run for value in trial}) == 4 * 6 * 3


def test_a_seed_reaches_libraries_that_only_the_trial_imports(tmp_path):
    source = """
        def objective(config):
            import numpy
            return {"draw": numpy.random.random()}

        first, second = (sweep(".", objective, name=name, num_samples=4, seed=3) for name in "ab")
        draws = [[result.metrics["draw"] for result in results] for results in (first, second)]
        assert draws[0] == draws[1] and len(set(draws[0])) == 4, draws
    """
    run_script(tmp_path, source)


def test_the_context_describes_the_trial(tmp_path):
    def objective(config):
        context = tune.get_context()
        return {
            "names": (context.get_experiment_name(), context.get_trial_name(), context.get_trial_id()),
            "folder": context.get_trial_dir(),
            "resources": context.get_trial_resources().required_resources,
        }

    result = sweep(
        tmp_path,
        tune.with_resources(objective, {"cpu": 2}),
        trial_name_creator=lambda trial: f"mine-{trial.trial_id}",
        trial_dirname_creator=lambda trial: "here",
    )[0]

    trial_id = result.metrics["trial_id"]
    assert result.metrics["names"] == ("run", f"mine-{trial_id}", trial_id)
    assert result.metrics["folder"] == result.path == str(tmp_path / "run" / "here")
    assert result.metrics["resources"] == {"CPU": 2}


def test_trials_never_share_a_folder_even_with_an_earlier_sweep(tmp_path):
    def fit():
        space = {"x": tune.grid_search([1, 2])}
        return sweep(tmp_path, report_saved, space, trial_dirname_creator=lambda trial: "same")

    results = [*fit(), *fit()]

    assert len({result.path for result in results}) == 4
    assert [saved_in(result.checkpoint)["x"] for result in results] == [1, 2, 1, 2]
    assert len(tune.Tuner.restore(tmp_path / "run", report_saved).get_results()) == 2


def test_the_time_budget_ends_an_endless_sweep(tmp_path):
    results = sweep(tmp_path, lambda config: time.sleep(600), num_samples=-1, time_budget_s=1)

    assert [result.stop_reason.kind for result in results] == ["budget", "budget"]
    assert not results.errors


def test_a_huge_sweep_is_expanded_lazily(tmp_path):
    class AfterOne(tune.Stopper):
        seen = False

        def __call__(self, trial_id, result):
            self.seen = True
            return False

        def stop_all(self):
            return self.seen

    space = {key: tune.grid_search(range(100)) for key in "abc"}
    sweep(tmp_path, lambda config: 1, space, num_samples=1000, stop=AfterOne())

    assert len(events_of(tmp_path / "run", ev.JobSubmitted)) < 50


def test_a_sweep_can_run_off_the_main_thread(tmp_path):
    fitted = []
    thread = threading.Thread(target=lambda: fitted.append(sweep(tmp_path, lambda config: 4)))
    thread.start()
    thread.join()
    assert fitted[0][0].metrics["_metric"] == 4


def test_workers_can_be_spawned_where_fork_is_unsafe(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALHEAD_START_METHOD", "spawn")

    def objective(config):
        report_saved(
            {"forked": "TRIALHEAD_FDS" not in Path("/proc/self/environ").read_text(), "argv": sys.argv}
        )

    results = sweep(tmp_path, objective, num_samples=2)
    assert [saved_in(result.checkpoint) for result in results] == [{"forked": False, "argv": sys.argv}] * 2


def test_outside_a_trial_report_only_warns():
    with pytest.warns(UserWarning, match="outside a trial"):
        assert tune.report({"a": 1}) is None

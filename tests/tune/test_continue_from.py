"""`tune.continue_from` trains results further, and needs nothing of their run once it has begun."""

import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.sweeps import ROOT, report_saved, saved_in, start_script, sweep
from trialhead import runs, train, tune

SECRET = "hunter2-hunter2"
LOWEST = {"metric": "loss", "mode": "min", "verbose": 0}


def learns(config):
    """Its weight shows how much training it has had, whoever did it."""
    saved = saved_in(tune.get_checkpoint())
    weight = saved.get("weight", 0)
    for epoch in range(saved.get("epoch", 0) + 1, config["epochs"] + 1):
        weight += config["optimizer"]["lr"]
        report_saved({"epoch": epoch, "weight": weight, "loss": 1 / weight, "$odd": 2**70})


def first_sweep(folder, name="mon", **more):
    space = {"optimizer": {"lr": tune.grid_search([1, 2, 3]), "betas": (0.9, 0.99)}, "epochs": 2, **more}
    return sweep(folder, learns, space, name=name, **LOWEST)


@pytest.fixture
def monday(tmp_path):
    return first_sweep(tmp_path)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_best_go_on_with_their_curves_joined(tmp_path, monday):
    before, best = files_in(tmp_path / "mon"), monday.top(2)
    space = tune.continue_from(best, epochs=4, **{"optimizer/lr": 10})
    kept = tune.CheckpointConfig(num_to_keep=1, keep_best_trials=1)
    tuesday = sweep(tmp_path, learns, space, name="tue", checkpoint_config=kept, **LOWEST)

    assert files_in(tmp_path / "mon") == before and best[0].config["epochs"] == 2
    assert [it.metrics["weight"] for it in tuesday] == [26, 24]
    assert tuesday[0].config == {"optimizer": {"lr": 10, "betas": (0.9, 0.99)}, "epochs": 4}
    ids = [it.metrics["trial_id"] for it in (best[0], tuesday[0])]
    assert (tuesday[0].parent.trial, tuesday[0].parent.run) == (ids[0], str(tmp_path / "mon"))
    frame = tuesday[0].metrics_dataframe
    assert list(frame["training_iteration"]) == [1, 2, 3, 4] and list(frame["weight"]) == [3, 6, 16, 26]
    assert list(frame["config/optimizer/lr"]) == [3, 3, 10, 10] and list(frame["trial_id"][1:3]) == ids
    assert frame["time_total_s"].is_monotonic_increasing
    assert not [it for it in tuesday.why() if it.severity != "info"]
    assert "go on from 2 earlier trials" in repr(runs.compare(tmp_path / "mon", tmp_path / "tue"))

    shutil.rmtree(tmp_path / "mon")
    third = tune.continue_from(tuesday[0].path, epochs=5, optimizer={"lr": tune.grid_search([100, 200])})
    wednesday = sweep(tmp_path, learns, third, name="wed", **LOWEST)
    shutil.rmtree(tmp_path / "tue")
    run = runs.open(tmp_path / "wed")
    assert list(run.trials["parent"]) == [ids[1]] * 2
    assert list(run.curves["weight"]) == [3, 6, 16, 26, 126, 3, 6, 16, 26, 226]
    assert list(run.curves["inherited_from"][1:3]) == ids
    assert [1, 2, 3, 4, 5] in [list(trace.x)[:5] for trace in run.plot_curves().data]
    copy = pickle.dumps(wednesday)
    shutil.rmtree(tmp_path / "wed")
    assert list(pickle.loads(copy)[1].metrics_dataframe["epoch"]) == [1, 2, 3, 4, 5]


def test_a_killed_run_is_restored_without_its_parents(tmp_path):
    first_sweep(tmp_path, api_key=SECRET)
    source = f"""
        from tests.tune.test_continue_from import learns

        class Kills(tune.Callback):
            def on_trial_start(self, iteration, trials, trial):
                if sys.argv[1:] == ["kill"]:
                    os.kill(os.getpid(), signal.SIGKILL)

        parents = tune.ResultGrid(tune.ExperimentAnalysis("mon"))
        space = tune.continue_from(parents, epochs=3, api_key={SECRET[::-1]!r}[::-1])
        sweep(".", learns, space, name="tue", callbacks=[Kills()])
    """
    killed = start_script(tmp_path, source, "kill", env={"TUNE_MAX_PENDING_TRIALS_PG": "1"})
    output, _ = killed.communicate(timeout=240)
    assert killed.returncode == -signal.SIGKILL, output
    stored = tune.ResultGrid(tune.ExperimentAnalysis(tmp_path / "mon"))
    with pytest.raises(ValueError, match=r"only a stand-in for api_key.*continue_from\(results, "):
        tune.continue_from(stored)
    again, reordered = (tune.continue_from(it, epochs=3, api_key=SECRET) for it in (stored, stored[::-1]))
    shutil.rmtree(tmp_path / "mon")

    with pytest.raises(ValueError, match="same results in the same order"):
        tune.Tuner.restore(tmp_path / "tue", learns, param_space=reordered).fit()
    results = tune.Tuner.restore(tmp_path / "tue", learns, param_space=again).fit()
    assert [list(it.metrics_dataframe["weight"]) for it in results] == [[1, 2, 3], [2, 4, 6], [3, 6, 9]]
    assert results[0].config["api_key"] == SECRET
    assert not any(SECRET.encode() in data for data in files_in(tmp_path / "tue").values())


def test_it_may_reuse_its_parents_name_and_a_retry_starts_from_the_parent_again(tmp_path, monday):
    def fails_once(config):
        if not Path("failed").exists():
            Path("failed").touch()
            tune.report({"epoch": -1, "loss": 9.0})
            raise OSError("a bad disk")
        learns(config)

    retry = tune.FailureConfig(max_failures=1)
    [result] = sweep(
        tmp_path, fails_once, tune.continue_from(monday[0], epochs=3), name="mon", failure_config=retry
    )
    assert (
        list(result.metrics_dataframe["epoch"]) == [1, 2, 3] and saved_in(monday[0].checkpoint)["epoch"] == 2
    )


def test_a_class_goes_on_from_its_checkpoints_iteration(tmp_path):
    class Counts(tune.Trainable):
        count = 0

        def step(self):
            self.count += 1
            return {"count": self.count, "iteration_seen": self.iteration}

        def save_checkpoint(self, folder):
            return {"count": self.count}

        def load_checkpoint(self, saved):
            self.count = saved["count"]

    every_two = tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=False)
    first = sweep(tmp_path, Counts, stop={"training_iteration": 3}, checkpoint_config=every_two)
    [result] = sweep(tmp_path, Counts, tune.continue_from(first), name="more", stop={"training_iteration": 5})
    frame = result.metrics_dataframe
    assert list(frame["count"]) == list(frame["training_iteration"]) == [1, 2, 3, 4, 5]
    assert list(frame["iteration_seen"]) == [0, 1, 2, 3, 4] and frame["trial_id"][2] != frame["trial_id"][1]


def test_a_trainers_result_goes_on_in_a_bucket_and_back(tmp_path, moto_bucket):
    def loop(config):
        report_saved({"epoch": 1, "weight": 5, "loss": 0.2}, train.report)

    trained = train.DataParallelTrainer(
        loop,
        train_loop_config={"optimizer": {"lr": 1}, "epochs": 1},
        run_config=train.RunConfig(name="trained", storage_path=tmp_path),
    ).fit()
    there = sweep(moto_bucket.uri, learns, tune.continue_from(pickle.loads(pickle.dumps(trained)), epochs=2))
    [back] = sweep(tmp_path, learns, tune.continue_from(there, epochs=3))
    assert list(back.metrics_dataframe["weight"]) == [5, 6, 7] and back.metrics["training_iteration"] == 3


def test_a_command_finds_its_parents_files(tmp_path):
    script = tmp_path / "count.py"
    script.write_text(
        "import pathlib, sys\n"
        "saved = pathlib.Path(sys.argv[1], 'total')\n"
        "total = int(sys.argv[2]) + int(saved.read_text() if saved.exists() else 0)\n"
        "saved.write_text(str(total))\n"
        "print(f'loss={total}')\n"
    )
    command = tune.command([sys.executable, str(script), "{checkpoint_dir}", "{step}"])
    first = sweep(tmp_path, command, {"step": 3}, **LOWEST)
    [result] = sweep(tmp_path, command, tune.continue_from(first, step=4), name="more", **LOWEST)
    assert list(result.metrics_dataframe["loss"]) == [3, 7]


def test_why_names_a_trial_that_started_over_or_had_nothing_to_do(tmp_path, monday):
    def starts_over(config):
        tune.report({"epoch": 1, "loss": 1.0})

    space = tune.continue_from(monday[0])
    for trainable, code in ((starts_over, "checkpoint-not-loaded"), (learns, "nothing-to-continue")):
        found = [it for it in sweep(tmp_path, trainable, space, name=code).why() if it.severity != "info"]
        assert [it.code for it in found] == [code]
        assert f"its parent, trial {monday[0].metrics['trial_id']}" in found[0].evidence[0]


def test_the_example_in_the_docs_runs(tmp_path):
    [example] = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/continuing.md").read_text())
    exec(example.replace('"runs"', repr(str(tmp_path))), {})
    assert len(runs.open(tmp_path / "tue").trials) == 2


def test_a_table_has_the_trials_that_never_reported(tmp_path):
    results = sweep(tmp_path, lambda config: {"loss": 1 / config["x"]}, {"x": tune.grid_search([0, 1])})
    frame = results.get_dataframe()
    assert list(frame["state"]) == ["failed", "finished"] and list(frame["config/x"]) == [0, 1]
    assert "ZeroDivisionError" in frame["error"][0] and frame["loss"][1] == 1


def test_mistakes_are_named_before_anything_runs(tmp_path, monday):
    for key, meant in (("epoch", "epochs"), ("lr", "optimizer/lr"), ("optimizer.lr", "optimizer/lr")):
        with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
            tune.continue_from(monday, **{key: 1})
    with pytest.warns(UserWarning, match="adds 'freeze'"):
        assert tune.continue_from(monday[0], freeze=True).space["grid_search"][0]["freeze"]
    with pytest.raises(ValueError, match="no result"):
        tune.continue_from([])
    with pytest.raises(TypeError, match="given a Checkpoint"):
        tune.continue_from([monday[0].checkpoint])
    with pytest.raises(ValueError, match="It saved none"):
        tune.continue_from(sweep(tmp_path, lambda config: 1.0))
    space = tune.continue_from(monday)
    with pytest.raises(ValueError, match="search_alg"):
        sweep(tmp_path, learns, space, search_alg="auto", **LOWEST)
    with pytest.raises(Exception, match="must be the whole param_space"):
        sweep(tmp_path, learns, {"start": space})

    saved = Path(monday[2].checkpoint.path, "state.json")
    saved.write_text(saved.read_text().replace("6", "7"))
    with pytest.raises(ValueError, match=r"no longer as it was saved: state\.json has changed"):
        sweep(tmp_path, learns, space, name="mon")
    assert len(runs.open(tmp_path / "mon").trials) == 3
    assert not list(tmp_path.glob("mon/_trialhead/parents/*"))
    shutil.rmtree(saved.parent)
    with pytest.raises(ValueError, match="checkpoint_000001, is missing"):
        tune.continue_from(monday)

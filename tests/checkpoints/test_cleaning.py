"""`max_total_bytes` and `trialhead clean`, on real runs. `tests/core` has the cap under kills."""

import itertools
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.polling import wait_until
from tests.support.sweeps import report_saved, saved_in, start_script, sweep
from trialhead import train, tune
from trialhead._cli.app import run as main
from trialhead._history import open_run
from trialhead._journal import JournalWriter, is_run
from trialhead._model.checks import check_bytes
from trialhead._storage import open_storage
from trialhead.train.data_parallel_trainer import DataParallelTrainer

LOSSES = [5, 1, 4, 3]  # So that a trial's best checkpoint is not its latest.
SPACE = {"x": tune.grid_search([2, 1, 3, 4])}


def curve(config):
    for step in range(saved_in(tune.get_checkpoint()).get("step", -1) + 1, len(LOSSES)):
        report_saved({"step": step, "loss": LOSSES[step] + config["x"]})
        if config["x"] == 4 and step == 2:
            raise ValueError("Unlucky.")


def kept(run):
    """The steps that storage holds, by each trial's x."""
    view, steps = open_run(run), {}
    for it in view.every_checkpoint.values():
        if any(view.storage.list(it.path)):
            steps.setdefault(it.row.config.get("x"), []).append(it.metrics()["step"])
    return steps


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main([*map(str, arguments)]) == status
        printed = capsys.readouterr()
        text = printed.err if status else printed.out
        return json.loads(text) if "--json" in arguments else " ".join(text.split())

    return call


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    sweep(folder, curve, SPACE, metric="loss", mode="min", verbose=0)
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_clean_shows_first_then_deletes_by_each_rule_and_the_ledger_says_who(run, cli, monkeypatch):
    monkeypatch.setenv("USER", "ada")
    before, elapsed = kept(run), open_run(run).state.elapsed_s()
    files = {it: it.read_bytes() for it in run.rglob("*") if it.is_file()}
    shown = cli("clean", run)
    assert "Would delete 7 checkpoints" in shown and "add --yes" in shown and "would free" in shown
    assert files == {it: it.read_bytes() for it in run.rglob("*") if it.is_file()}

    planned = cli("clean", run, "--json")
    assert cli("clean", run, "--yes", "--json") == {**planned, "deleted": True}
    assert kept(run) == {1: [1, 3], 2: [1, 3], 3: [1, 3], 4: [1, 2]} != before
    assert "Nothing to delete" in cli("clean", run, "--yes")
    cli("clean", run, "--max-bytes", planned["size_left"] - 1, "--yes")
    assert kept(run)[3] == [3] and kept(run)[2] == [1, 3]
    cli("clean", run, "--keep-best-trials", 2, "--yes")
    assert kept(run) == {1: [1, 3], 2: [1, 3], 4: [1, 2]}
    assert "The limit of 1 bytes can't be met" in cli("clean", run, "--max-bytes", 1, "--yes")
    assert kept(run) == {1: [1, 3], 4: [1, 2]}

    gone = [it for it in cli("checkpoints", run, "--json")["checkpoints"] if it["state"] != "present"]
    assert len(gone) == 11 and all(it["state"] == "deleted" and "ada on " in it["reason"] for it in gone)
    assert "`trialhead clean` deleted 11 checkpoints" in cli("why", run)
    assert (open_run(run).state.elapsed_s(), open_run(run).outcome) == (elapsed, "finished")
    results = tune.Tuner.restore(run, curve, resume_errored=True).fit()
    assert list(results[3].metrics_dataframe["step"]) == [0, 1, 2, 3] and not results.errors
    assert saved_in(results.get_best_result().get_best_checkpoint("loss", "min"))["step"] == 1


def test_nothing_goes_in_favour_of_a_checkpoint_that_is_lost(run, cli):
    shutil.rmtree(run / open_run(run).all_jobs[1].folder)
    assert "missing or damaged: 4" in cli("clean", run, "--keep-best-trials", 1, "--yes")
    assert kept(run) == {2: [1, 3], 4: [1, 2]}


KILLED_AT_A_WRITE = """
import os, sys
from trialhead._cli.app import run

left = int(sys.argv[2])
def dying(call):
    def wrapper(*arguments, **options):
        global left
        if (left := left - 1) == 0:
            os.kill(os.getpid(), 9)
        return call(*arguments, **options)
    return wrapper
os.write, os.rename, os.rmdir = map(dying, (os.write, os.rename, os.rmdir))
sys.exit(run(["clean", sys.argv[1], "--keep-best-trials", "1", "--yes"]))
"""


def test_the_next_clean_or_restore_finishes_one_that_was_killed(finished, tmp_path, cli):
    for call in (1, 4, 9, 20):
        run = shutil.copytree(finished, tmp_path / str(call))
        assert start_script(tmp_path, KILLED_AT_A_WRITE, run, call).wait() == -9
        assert {it["state"] for it in cli("checkpoints", run, "--json")["checkpoints"]} <= {
            "present",
            "deleted",
        }
        if call == 9:
            tune.Tuner.restore(run, curve).fit()
        else:
            cli("clean", run, "--keep-best-trials", 1, "--yes")
        assert kept(run) == {1: [1, 3], 4: [1, 2]}
        assert not any(it.is_file() for it in run.glob("_trialhead/deleting/**/*"))


def test_a_run_in_a_bucket_is_cleaned(finished, moto_bucket, cli):
    uri = f"{moto_bucket.uri}/run"
    storage = open_storage(uri)
    for file in filter(Path.is_file, finished.rglob("*")):
        if "checkpoint_" in str(file) or "_trialhead" in str(file):
            storage.write(str(file.relative_to(finished)), file.read_bytes())
    assert "Deleted 7 checkpoints" in cli("clean", uri, "--yes")
    assert kept(uri) == {1: [1, 3], 2: [1, 3], 3: [1, 3], 4: [1, 2]}


def test_an_interrupted_run_of_format_1_is_cleaned_and_goes_on(tmp_path, cli):
    from tests.formats import workloads

    runs = shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "runs")
    elapsed = open_run(runs / "tune").state.elapsed_s()
    assert cli("clean", runs / "tune", "--keep-best-trials", 1, "--yes", "--json")["size"]
    after = open_run(runs / "tune")
    assert (after.outcome, after.state.elapsed_s()) == ("interrupted", elapsed)
    results = tune.Tuner.restore(runs / "tune", workloads.trainable).fit()
    assert results[0].checkpoint is None and list(results[2].metrics_dataframe["start"]) == [0, 0, 2, 2]


def test_sweeps_of_one_name_are_cleaned_one_by_one(run, cli):
    sweep(run.parent, curve, {"x": 0}, verbose=0)
    assert "Deleted 7 checkpoints" in cli("clean", run / "sweep-1", "--yes")
    assert kept(run) == {0: [0, 1, 2, 3]} and "sweep-1" in cli("clean", run, "--yes")
    assert kept(run) == {0: [1, 3]} and kept(run / "sweep-1")[3] == [1, 3]


def test_clean_refuses_what_it_must_not_touch(run, tmp_path, cli):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/experiment_state-2025-01-01_00-00-00.json").write_text("{}")
    assert "Ray wrote this folder" in cli("clean", tmp_path / "ray", "--yes", status=2)
    assert "such as" in cli("clean", run, "--max-bytes", "lots", "--yes", status=2)
    before, holder = kept(run), JournalWriter(open_storage(run))
    try:
        assert "nothing was deleted" in cli("clean", run, "--yes", status=2)
    finally:
        holder.close()
    assert kept(run) == before


def waits_at_its_end(config):
    for step, loss in enumerate(LOSSES):
        report_saved({"step": step, "val_loss": loss}, train.report)
    while not Path(config["end"]).exists():
        time.sleep(0.05)


def test_a_live_trainer_is_asked_and_keeps_the_best_though_it_names_no_metric(tmp_path, cli):
    run, config = tmp_path / "run", train.RunConfig(name="run", storage_path=tmp_path)
    trainer = DataParallelTrainer(
        waits_at_its_end, train_loop_config={"end": f"{run}.end"}, run_config=config
    )
    with ThreadPoolExecutor(1) as thread:
        fitted = thread.submit(trainer.fit)
        try:
            wait_until(
                lambda: (
                    is_run(open_storage(run))
                    and any(len(it.checkpoints) == 4 for it in open_run(run).all_jobs)
                )
            )
            assert "is for a sweep" in cli("clean", run, "--keep-best-trials", 1, status=2)
            assert "The driver is deleting 2 checkpoints" in cli("clean", run, "--yes")
        finally:
            Path(f"{run}.end").touch()
    assert [metrics["step"] for _, metrics in fitted.result().best_checkpoints] == [1, 3] == kept(run)[None]


def test_the_cap_takes_the_least_needed_and_says_when_that_is_not_enough(finished, tmp_path, cli):
    size = max(it.size for it in open_run(finished).every_checkpoint.values())
    for count, expected in [(6, {1: [1, 3], 2: [1, 3], 4: [1, 2]}), (1, {1: [1, 3], 4: [1, 2]})]:
        capped = tune.CheckpointConfig(max_total_bytes=f"{count * size} B")
        folder, settings = (
            tmp_path / str(count),
            {"metric": "loss", "mode": "min", "max_concurrent_trials": 1},
        )
        sweep(folder, curve, SPACE, checkpoint_config=capped, verbose=0, **settings)
        why = cli("why", folder / "run")
        assert kept(folder / "run") == expected and f"under max_total_bytes={count * size}" in why
        assert ("can't be met" in why) == (count == 1)


def lucky_at_first(config):
    """The search ranks x=0 first, and fresh seeds rank it last."""
    Path(config["folder"], f"{config['x']}-{tune.get_context().get_trial_id()}").touch()
    is_first = len(list(Path(config["folder"]).glob(f"{config['x']}-*"))) == 1
    report_saved({"x": config["x"], "loss": config["x"] if is_first else -config["x"]})


def test_the_cap_keeps_the_confirmed_winner(tmp_path):
    space, capped = (
        {"x": tune.grid_search([0, 1, 2]), "folder": str(tmp_path)},
        tune.CheckpointConfig(max_total_bytes=1),
    )
    settings = {"metric": "loss", "mode": "min", "confirm": tune.Confirm(top=2, seeds=2), "verbose": 0}
    results = sweep(tmp_path, lucky_at_first, space, checkpoint_config=capped, **settings)
    assert saved_in(results.get_best_result().checkpoint) == {"x": 1, "loss": -1}
    assert not any(it.checkpoint for it in results if it.config["x"] != 1)


def loses_its_best(config):
    for step, loss in enumerate([1, 2, 3, 4]):
        if step == 2:
            shutil.rmtree(min(Path(config["run"]).glob("checkpoint_*"), key=lambda it: it.stat().st_mtime_ns))
        report_saved({"step": step, "loss": loss}, train.report)


def test_a_trainers_cap_keeps_the_best_that_is_still_there(tmp_path):
    config = train.RunConfig("run", tmp_path, checkpoint_config=train.CheckpointConfig(max_total_bytes=1))
    DataParallelTrainer(loses_its_best, train_loop_config={"run": f"{tmp_path}/run"}, run_config=config).fit()
    assert kept(tmp_path / "run") == {None: [1, 3]}


def test_sizes_read_as_people_write_them():
    sizes = {"20GB": 2e10, " 1.5 gib ": 1.5 * 2**30, "500M": 5e8, "1e9": 1e9, 2e9: 2e9, ".5kB": 500, "7": 7}
    assert {given: check_bytes("size", given) for given in sizes} == sizes
    for given, kind in itertools.product(
        ["", "GB", "-1", "1,5GB", 0, True, float("nan"), "1e999"], (tune, train)
    ):
        with pytest.raises(ValueError, match="max_total_bytes is"):
            kind.CheckpointConfig(max_total_bytes=given)


def test_the_best_is_synced_before_another_trial_loses_its_last(tmp_path, monkeypatch):
    synced = {}

    def note_what_is_there(storage, prefix):
        synced.setdefault(prefix, len(list(tmp_path.glob("run/*/checkpoint_*"))))

    monkeypatch.setattr("trialhead._storage.local.LocalStorage.make_durable", note_what_is_there)
    settings = {"checkpoint_config": tune.CheckpointConfig(keep_best_trials=1), "max_concurrent_trials": 1}
    space, lowest = {"loss": tune.grid_search([2, 1])}, {"metric": "loss", "mode": "min", "verbose": 0}
    best = sweep(tmp_path, report_saved, space, **settings, **lowest).get_best_result()
    assert synced == {str(Path(best.checkpoint.path).relative_to(tmp_path / "run")): 2}

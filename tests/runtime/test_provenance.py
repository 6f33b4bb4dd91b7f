"""A result says which code, commit, command, packages and seed made it."""

import importlib.metadata
import json
import random
import subprocess
import sys

import numpy
import pytest
from typer.testing import CliRunner

from tests.support.sweeps import events_of, note_down, noted, run_script, sweep
from trialhead import train, tune
from trialhead._cli.app import app
from trialhead._model import events as ev
from trialhead._project.provenance import command_line, git_state
from trialhead.train.data_parallel_trainer import DataParallelTrainer

SCRIPT = """
from settings import DEPTH
RATE = 0.1
UNUSED = 1

def helper():
    return 1

def trainable(config):
    import model
    return {"loss": helper() * RATE * DEPTH * model.X}

import blocks
space = {"block": tune.choice([blocks.Block]), "draw": tune.sample_from(lambda _: 1)}
if tune.Tuner.can_restore("runs/run"):
    tune.Tuner.restore("runs/run", trainable).fit()
else:
    sweep("runs", trainable, space, verbose=0)
"""
PROJECT = {
    "model.py": "from layers import X\nimport yaml\n",
    "layers.py": "X = 1\n",
    "settings.py": "DEPTH = 1\n",
    "blocks.py": "class Block: ...\n",
    "plots.py": "",
}


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "All")
    return git(folder, "rev-parse", "HEAD")


def make_project(folder):
    for name, text in PROJECT.items():
        (folder / name).write_text(text)


def status(*words):
    done = CliRunner().invoke(app, ["status", *map(str, words)])
    assert done.exit_code == 0, done.output
    return done.stdout


def test_the_version_follows_what_trials_use_and_a_restore_names_the_files(tmp_path):
    make_project(tmp_path)
    run_script(tmp_path, SCRIPT)
    (tmp_path / "plots.py").write_text("edited = True")
    script = "# A new line.\n" + SCRIPT.replace("UNUSED = 1", "UNUSED = 2")
    assert "has changed" not in run_script(tmp_path, script)

    for name in ("layers.py", "settings.py", "blocks.py"):
        (tmp_path / name).write_text(PROJECT[name] + "edited = True\n")
    assert "in blocks.py, layers.py and settings.py." in run_script(tmp_path, script)
    for old, new in (("RATE = 0.1", "RATE = 0.2"), ("return 1", "return 2")):
        script = script.replace(old, new)
        assert "in script.py." in run_script(tmp_path, script)

    results = tune.ResultGrid(tune.ExperimentAnalysis(tmp_path / "runs/run"))
    (finding,) = (it for it in results.why() if it.code == "trainable-changed")
    assert finding.facts["files"] == ["blocks.py", "layers.py", "script.py", "settings.py"]
    assert len({it.code_version for it in events_of(tmp_path / "runs/run", ev.DriverStarted)}) == 4


def test_a_script_that_is_saved_while_it_runs_does_not_lend_its_version(tmp_path):
    script = """
        def trainable(config):
            return {"loss": 1}

        def version(name):
            print("version", sweep("runs", trainable, name=name, verbose=0)[0].code_version)

        if sys.argv[1] == "twice":
            version("first")
        Path(__file__).write_text(Path(__file__).read_text().replace(": 1}", ": 2}"))
        version(sys.argv[1])
    """
    first, again = run_script(tmp_path, script, "twice").splitlines()
    (early_edit,) = run_script(tmp_path, script, "once").splitlines()
    (really_new,) = run_script(tmp_path, script.replace(": 1}", ": 2}"), "new").splitlines()
    assert first == again
    assert really_new not in (first, early_edit)


def test_a_run_records_its_commit_command_and_packages(tmp_path):
    make_project(tmp_path)
    head = commit_all(tmp_path)  # Without the script.
    run_script(tmp_path, SCRIPT, "--api-key", "sk-0123456789", "--password=hunter", "--lr", "0.1")
    run = tmp_path / "runs/run"
    (result,) = tune.ResultGrid(tune.ExperimentAnalysis(run))
    made = result.provenance

    assert (made.git_commit, made.git_dirty) == (head, True)
    words = ("--api-key", "<hidden>", "--password=<hidden>", "--lr", "0.1")
    assert made.command == (sys.executable, str(tmp_path / "script.py"), *words)
    assert made.packages["pyyaml"] == importlib.metadata.version("pyyaml")
    assert "logging" not in made.packages
    stored = b"".join(it.read_bytes() for it in run.rglob("*") if it.is_file())
    assert b"sk-0123" not in stored
    assert b"hunter" not in stored

    data, text = json.loads(status(run, "--json")), status(run, "--all")
    (fit,) = data["fits"]
    assert (fit["git_commit"], fit["code_version"], fit["packages"]) == (
        head,
        result.code_version,
        made.packages,
    )
    assert data["trials"][0]["seed"] == result.seed
    for shown in (f"{head[:12]}, with uncommitted changes", "--lr 0.1", "pyyaml", str(result.seed)):
        assert shown in text


def test_a_tree_is_dirty_for_changes_and_for_untracked_code_but_not_for_results(tmp_path):
    assert git_state([str(tmp_path)], ()) == (None, None)
    make_project(tmp_path)
    head = commit_all(tmp_path)
    (tmp_path / "new").mkdir()
    (tmp_path / "new/a.py").touch()
    assert git_state([str(tmp_path / "new")], [str(tmp_path / "model.py")]) == (head, False)
    assert git_state([str(tmp_path)], [str(tmp_path / "new/a.py")]) == (head, True)
    (tmp_path / "plots.py").write_text("edited = True")
    assert git_state([str(tmp_path)], ()) == (head, True)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            "--password 123 --max-tokens 5 --sort_key=loss",
            "--password <hidden> --max-tokens 5 --sort_key=loss",
        ),
        (
            "-token abc wandb.api_key=abc +db.password=a=b",
            "-token <hidden> wandb.api_key=<hidden> +db.password=<hidden>",
        ),
        ("--hf-token -a/b=c --use-auth --lr=1", "--hf-token <hidden> --use-auth --lr=1"),
        ("--db=postgres://me:pw@host/a", "--db=postgres://me:<hidden>@host/a"),
        ("x-sk-12345678 --api-key sk-12345678", "x-<hidden> --api-key <hidden>"),
        ('--set {"api_key":"sk-1234ABCD"}', '--set {"api_key":"<hidden>"}'),
    ],
)
def test_a_command_line_loses_its_secrets_and_nothing_else(given, stored):
    assert command_line(given.split()) == tuple(stored.split())


def draws():
    import torch

    return [random.random(), numpy.random.rand(), torch.rand(1).item()]


def draws_from(seed):
    import torch

    by_torch = torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()
    for_numpy = seed if seed < 2**32 else divmod(seed, 2**32)
    return [random.Random(seed).random(), numpy.random.RandomState(for_numpy).rand(), by_torch]


@pytest.mark.parametrize("settings", [{}, {"seed": 3}, {"reuse_actors": True}])
def test_a_trials_seed_gives_its_draws_again(tmp_path, settings):
    results = sweep(tmp_path, lambda _: {"draws": draws()}, num_samples=3, verbose=0, **settings)
    assert [it.metrics["draws"] for it in results] == [draws_from(it.seed) for it in results]
    assert len({it.seed for it in results}) == 3


def test_each_attempt_and_rank_of_a_gang_has_its_own_recorded_seed(tmp_path):
    def loop():
        rank = train.get_context().get_world_rank()
        note_down(tmp_path / str(rank), draws())
        train.report({})
        if rank == 0 and len(noted(tmp_path / "0")) == 1:
            raise ValueError("Try again.")

    config = train.RunConfig(name="run", storage_path=tmp_path, failure_config=train.FailureConfig(1))
    scaling = train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    result = DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()

    first, last = (
        it["seed"] for it in json.loads(status(tmp_path / "run", "--json"))["trials"][0]["attempts"]
    )
    assert first != last == result.seed
    for rank in range(2):
        assert noted(tmp_path / str(rank)) == [draws_from(first + rank), draws_from(last + rank)]

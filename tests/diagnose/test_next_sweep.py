"""The next sweep that `why` prints runs as it is, and starts from what the last one found."""

import os
import subprocess
import sys
import textwrap

from tests.diagnose.reading import the
from tests.support.sweeps import sweep
from trialhead import runs, tune
from trialhead._history import open_run
from trialhead._present.progress.findings import brief
from trialhead._present.why import render
from trialhead.tune.schedulers import ASHAScheduler

ODD = 'it\'s "$(touch pwned)" `x` \\ \x1b[2J\né'
SECRET = "hunter2-hunter2"


def printed_code(finding):
    """As it is copied from a terminal."""
    text = render(finding)
    assert "\x1b" not in text and SECRET not in text
    return textwrap.dedent("\n".join(text.splitlines()[-len(finding.facts["next_sweep"].splitlines()) :]))


def is_warm(path):
    return open_run(path).state.plugins["warmup"]["has"] >= 12


def activation(x):
    return x


def objective(config):
    tune.report({"loss": (config["model"]["x"] - 1.6) ** 2 + (config["y"] + 0.5) ** 2})


def test_in_python_it_keeps_all_but_the_ranges(tmp_path):
    space = {
        "model": {"x": tune.uniform(0, 1), "shape": (3,), "activation": activation},
        "y": tune.quniform(0.5, 1.5, 0.01),
        "kind": tune.grid_search(["a", ODD]),
        "api_key": SECRET,
        ODD: float("inf"),
    }
    settings = {"metric": "loss", "mode": "min", "num_samples": 10, "seed": 1, "verbose": 0}
    first = sweep(tmp_path, objective, space, name="it's", scheduler=ASHAScheduler(max_t=7), **settings)
    found = [it for it in first.why() if it.code == "optimum-at-boundary"]
    assert {it.facts["key"] for it in found} == {"model/x", "y"} and len(brief(found[0]).splitlines()) == 2
    code = printed_code(found[0])
    assert "Define as before: objective, activation, api_key" in code and "max_t=7" in code

    names = {"objective": objective, "activation": activation, "api_key": SECRET}
    exec(code, names)
    second = names["results"]
    assert second.experiment_path == f"{tmp_path}/it's-wider" and len(second) == 20
    assert is_warm(second.experiment_path) and not second.errors
    best = second.get_best_result().config
    assert best["model"]["x"] > 1 and best["y"] < 0.5
    assert (best["model"]["shape"], best["model"]["activation"], best[ODD]) == (
        (3,),
        activation,
        float("inf"),
    )


def test_for_a_command_it_is_a_line_for_the_shell(tmp_path):
    program = 'printf %s "$2$3$4" > seen\necho "loss=$((1000 - $1))"'
    options = ["--metric", "loss", "--mode", "min", "--samples", "12", "--seed", "0", "--retries", "1"]
    options += [
        "--name",
        "mon",
        "--storage",
        "a b",
        "--cpus",
        "0.5",
        "--concurrency",
        "1",
        "--scheduler",
        "asha(max_t=5)",
    ]
    options += ["--param", "n=randint(1, 100)", "--param", f"text={ODD!r}", "--param", f"token={SECRET}"]
    command = ["sh", "-c", program, "sh", "{n}", "{text}", "{token}", ODD]
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "TOKEN": SECRET}
    subprocess.run(["trialhead", "sweep", *options, "--", *command], cwd=tmp_path, env=env, check=True)
    (tmp_path / "seen").unlink()

    code = printed_code(the(runs.open(tmp_path / "a b/mon").why(), "optimum-at-boundary"))
    subprocess.run(["bash", "-c", code], cwd="/", env=env, check=True)
    assert (tmp_path / "seen").read_text() == ODD + SECRET + ODD and not (tmp_path / "pwned").exists()
    second = runs.open(tmp_path / "a b/mon-wider")
    assert second.best < 900 and len(second.trials) == 12 and is_warm(second.path)
    differences = runs.compare(tmp_path / "a b/mon", second).differences.index
    assert [key for part, key in differences if part not in ("code", "versions")] == ["n", "search_alg"]

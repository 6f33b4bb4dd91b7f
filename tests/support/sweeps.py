"""Short ways to run real sweeps and real scripts."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil

from tests.support.polling import wait_until
from trialhead import tune
from trialhead._journal import read_journal
from trialhead._storage import open_storage

ROOT = Path(__file__).parents[2]


def sweep(folder, trainable, space=None, **settings):
    """Fits a run named "run". Each keyword goes to whichever config has a field of that name."""
    for_tune = {
        key: settings.pop(key) for key in list(settings) if key in tune.TuneConfig.__dataclass_fields__
    }
    run_config = tune.RunConfig(**{"name": "run", "storage_path": folder, **settings})
    return tune.Tuner(
        trainable, param_space=space, tune_config=tune.TuneConfig(**for_tune), run_config=run_config
    ).fit()


def events_of(run, kind):
    return [event for event in read_journal(open_storage(run)) if isinstance(event, kind)]


def report_saved(metrics, report=tune.report, **options):
    """Reports with a checkpoint that holds the metrics."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.json").write_text(json.dumps(metrics))
        report(metrics, checkpoint=tune.Checkpoint.from_directory(folder), **options)


def saved_in(checkpoint):
    if checkpoint is None:
        return {}
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, "state.json").read_text())


def note_down(path, value):
    with open(path, "a") as file:
        file.write(json.dumps(value) + "\n")


def noted(path):
    text = Path(path).read_text() if os.path.exists(path) else ""
    return [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("\n")]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(pids):
    wait_until(lambda: all(map(is_gone, pids)), limit_s=60)


def start_script(folder, source, *arguments, env=None):
    """Starts a driver of its own in `folder`, with the helpers of this module at hand."""
    script = Path(folder, "script.py")
    prelude = (
        "import os, signal, subprocess, sys, time\nimport trialhead\nfrom tests.support.sweeps import *\n"
    )
    script.write_text(prelude + textwrap.dedent(source))
    return subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_script(folder, source, *arguments, env=None):
    process = start_script(folder, source, *arguments, env=env)
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    return output

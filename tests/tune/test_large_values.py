"""Large arrays, lists and objects in reports: stored beside the journal, and kept by no driver."""

import gc
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
from pyarrow import fs

from tests.views.reading import csv_rows, json_rows, tensorboard_events
from trialhead import tune
from trialhead._journal import JournalWriter, read_journal
from trialhead._journal.objects import Objects
from trialhead._model import events as ev
from trialhead._model.values import Opaque
from trialhead._storage import StorageError, open_storage
from trialhead._worker.metrics import capture_metrics


def fit(folder, objective, callback=None, filesystem=None):
    callbacks = [callback] if callback else None
    run_config = tune.RunConfig("run", str(folder), filesystem, callbacks=callbacks, verbose=0)
    [result] = tune.Tuner(objective, run_config=run_config).fit()
    assert result.error is None
    return result


def test_results_callbacks_and_tensorboard_get_them_and_tables_name_their_files(tmp_path):
    image = numpy.arange(3 * 40 * 40, dtype="float32").reshape(3, 40, 40)
    lists = {"list": [[0.5, 1, None]] * 400, "tuple": tuple(range(2000)), "short": [1, 2]}
    heard = []

    class Listener(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            heard.append(result)

    def objective(config):
        blob = SimpleNamespace(data=bytes(3_000_000))
        tune.report({"image": image, "turned": [image.T.astype(">f8")], "blob": blob, **lists})

    result = fit(tmp_path, objective, Listener())

    untrusted, trusted = (tune.Result.from_path(result.path, trust=it).metrics for it in (False, True))
    for metrics in (heard[0], result.metrics, result.metrics_dataframe.iloc[0], untrusted):
        assert metrics["image"].dtype == "float32" and (metrics["image"] == image).all()
        assert (metrics["turned"][0] == image.T).all() and {key: metrics[key] for key in lists} == lists
    assert isinstance(untrusted["blob"], Opaque) and len(trusted["blob"].data) == 3_000_000
    histogram = tensorboard_events(result.path).Histograms("ray/tune/image")[0].histogram_value
    assert (histogram.max, histogram.sum, sum(histogram.bucket)) == (image.max(), image.sum(), image.size)
    assert tensorboard_events(result.path).Histograms("ray/tune/list")[0].histogram_value.sum == 600
    [row], [cells] = json_rows(result.path), csv_rows(result.path)
    what, file = row["image"].strip("<>").split(" in ")
    assert (what, cells["image"], row["short"]) == (
        "float32 array of shape (3, 40, 40)",
        row["image"],
        [1, 2],
    )
    assert (numpy.load(tmp_path / "run" / file) == image).all()

    (tmp_path / "run" / file).write_bytes((tmp_path / "run" / file).read_bytes()[:-1] + b"!")
    assert repr(tune.Result.from_path(result.path).metrics["image"]) == row["image"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_driver_keeps_none_of_them(tmp_path, is_remote):
    held = []

    class Scale(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["training_iteration"] == 2:
                tracemalloc.start()
            elif result["training_iteration"] == 40:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
                tracemalloc.stop()

    def objective(config):
        for _ in range(40):
            blob = SimpleNamespace(data=os.urandom(500_000))
            tune.report(
                {"array": numpy.random.rand(60_000), "blob": blob, "list": numpy.random.rand(2000).tolist()}
            )

    filesystem = fs.SubTreeFileSystem("/", fs.LocalFileSystem()) if is_remote else None
    fit(tmp_path, objective, Scale(), filesystem)
    assert held[0] < (18e6 if is_remote else 9e6)  # Of 40 MB. Some are on their way, and imports take some.


def test_they_survive_a_kill_of_the_driver_with_their_report(tmp_path):
    source = """
import os, sys, numpy
from trialhead import tune
driver = os.getpid()
def objective(config):
    tune.report({"image": numpy.ones((200, 200))})
    os.kill(driver, 9)
tune.Tuner(objective, run_config=tune.RunConfig("run", sys.argv[1], verbose=0)).fit()
"""
    assert subprocess.run([sys.executable, "-c", source, tmp_path], check=False).returncode == -signal.SIGKILL
    [result] = tune.ExperimentAnalysis(str(tmp_path / "run")).trials
    assert result.last_result["image"].sum() == 40_000


def test_a_report_is_not_stored_without_its_array(tmp_path):
    storage = open_storage(tmp_path)
    objects, journal = Objects(storage), JournalWriter(storage)
    journal.save_objects = objects.save
    list(journal.history())
    journal.append(ev.SchedulerIdled(1.0))
    journal.flush()
    Path(tmp_path, "_trialhead", "objects").touch()
    metrics, files = capture_metrics({"image": numpy.ones(5000)})
    objects.add_file(*files.popitem())
    journal.append(ev.Reported(1.0, "j", 1, metrics, 0.1, 0.1))
    for act in (journal.flush, journal.close):
        with pytest.raises(StorageError, match="objects"):
            act()
    assert list(read_journal(storage)) == [ev.SchedulerIdled(1.0)]

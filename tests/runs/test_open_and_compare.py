"""`trialhead.runs`, `trialhead list` and `trialhead compare`."""

import json
import math
import random
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pyarrow.fs
import pytest
from msgspec.structs import replace

from tests.support.scripted_run import ScriptedRun, failure_of
from trialhead import runs, tune
from trialhead._model import events as ev
from trialhead.errors import JournalDamagedError, NotARunError

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/formats"
MARKUP = "<img src=x onerror=alert(1)>\x1b[2J"


def cells(column):
    return [None if it != it else it for it in column]


def mixed(where, text="bad shard"):
    run = ScriptedRun(where, "loss")
    run.trial({"net": {"x": 1}, text: text}, {"loss": 4, "eval": {"acc": 0.5}}, {"loss": 3, text: 1})
    run.report(stopped := run.start(run.submit({"net": {"x": 2}})), {"loss": 5})
    run.stop(stopped)
    run.report(failed := run.start(run.submit({"net": {"x": 3}})), {"loss": 1})
    run.fail(failed, failure_of(ValueError(text)))
    run.fail(run.start(run.submit({"net": {"x": 4}})), failure_of(KeyError("k")))
    return run


def test_tables_say_how_each_trial_ended(tmp_path):
    mixed(tmp_path).close()
    run, frame = runs.open(tmp_path), tune.ExperimentAnalysis(tmp_path).dataframe()

    assert (run.kind, run.state, run.metric, run.mode, run.best) == ("tune", "finished", "loss", "min", 3)
    assert list(run.trials["state"]) == ["finished", "stopped", "failed", "failed"]
    assert cells(run.trials["error"]) == [None, None, "ValueError: bad shard", "KeyError: 'k'"]
    assert run.trials["stop_reason"][1] == "it fell short at rung 1"
    assert list(run.trials["config/net/x"]) == [1, 2, 3, 4]
    assert cells(run.trials["loss"]) == [3, 5, 1, None] and run.trials["eval/acc"][0] == 0.5
    assert run.curves[["training_iteration", "loss"]].values.tolist() == [[1, 4], [2, 3], [1, 5], [1, 1]]
    for column in ("state", "stop_reason", "error"):
        assert cells(frame[column]) == cells(run.trials[column])


def test_a_metric_with_the_name_of_a_column_is_not_lost(tmp_path):
    run = ScriptedRun(tmp_path, "error")
    run.trial({}, {"error": 0.25, "id": 7})
    run.close()
    opened, frame = runs.open(tmp_path), tune.ExperimentAnalysis(tmp_path).dataframe()

    assert opened.trials[["id", "metric/id", "metric/error"]].values.tolist() == [["abc_00000", 7, 0.25]]
    assert opened.curves[["id", "metric/id", "error"]].values.tolist() == [["abc_00000", 7, 0.25]]
    assert (frame["error"][0], frame["trial/error"][0], frame["state"][0]) == (0.25, None, "finished")


def test_a_view_of_a_live_run_stays_as_it_was(tmp_path):
    live = ScriptedRun(tmp_path, "loss")
    empty = runs.open(tmp_path)
    live.report(job := live.start(live.submit({"x": 1})), {"loss": 2})
    before = runs.open(tmp_path)
    live.report(job, {"loss": 1})
    del before.trials["loss"]

    assert (before.state, before.best, len(before.curves)) == ("running", 2, 1)
    assert before.trials[["state", "loss"]].values.tolist() == [["running", 2]]
    assert runs.open(tmp_path).best == 1
    assert empty.best is None and empty.trials["state"].empty and empty.curves["id"].empty
    with pytest.raises(AttributeError):
        before.state = "finished"
    live.close()


@pytest.mark.parametrize("seed", range(10))
def test_the_top_results_are_the_best_with_the_failed_last(tmp_path, seed):
    rng, run, expected = random.Random(seed), ScriptedRun(tmp_path, "acc", "max", journal=False), []
    for x in range(9):
        acc, fails = rng.choice([math.nan, math.inf, 1, 2, 3, 4]) if x else 0, rng.random() < 0.3
        run.report(job := run.start(run.submit({"x": x})), {"acc": acc})
        run.fail(job, failure_of(ValueError())) if fails else run.finish(job)
        expected += [(fails, -acc, x)] * math.isfinite(acc)
    results = tune.ResultGrid(run.view)

    for k in (1, 3, 99):
        assert [it.config["x"] for it in results.top(k)] == [x for *_, x in sorted(expected)[:k]]
    assert results.top(1, mode="min") == [results.get_best_result(mode="min")]
    with pytest.raises(ValueError, match="k is 0"):
        results.top(0)


def test_the_top_of_repeated_configs_has_each_once(tmp_path):
    run = ScriptedRun(tmp_path, "loss", journal=False, repeat=2)
    for x, loss in ((1, 0), (1, 9), (2, 3), (2, 2)):
        run.trial({"x": x}, {"loss": loss})
    assert [it.metrics["loss"] for it in tune.ResultGrid(run.view).top(3)] == [2, 0]


def test_a_folder_is_listed_with_every_kind_of_run_and_the_broken(tmp_path, command):
    mixed(tmp_path / "sweep").close()
    training = ScriptedRun(tmp_path / "training", "loss", kind="train")
    training.trial({}, {"loss": 1}, {"loss": 2})
    training.close(None)
    rl = ScriptedRun(tmp_path / "rl", kind="train")  # As it was stored before runs named their trainer.
    rl.emit(ev.DriverStarted, **_fields(replace(rl.state.drivers[0].started, code_name="rl_training")))
    rl.trial({}, {"reward": 0.25}, {"reward": 0.5})
    (tmp_path / "notes").mkdir()
    journal = next(shutil.copytree(tmp_path / "sweep", tmp_path / "torn").glob("_trialhead/journal/*"))
    journal.write_bytes(journal.read_bytes().replace(b"rung", b"ring", 1))

    listed = runs.list(tmp_path).set_index("name")
    assert {name: row.tolist() for name, row in listed[["kind", "state", "best"]].iterrows()} == {
        "sweep": ["tune", "finished", 3],
        "torn": ["tune", "damaged", 3],
        "training": ["train", "interrupted", 1],
        "rl": ["rl", "running", 0.5],
    }
    assert listed["failed"]["sweep"] == 2 and listed["started"].is_monotonic_increasing
    assert [it["name"] for it in json.loads(command("list", tmp_path, "--json")[1])["runs"]] == [
        *listed.index
    ]
    assert re.search(r"sweep +tune +finished +4 +2 +loss=3 .*bad shard", command("list", tmp_path)[1])
    assert list(runs.list(tmp_path / "rl")["name"]) == ["rl"] and runs.list(tmp_path / "notes")["name"].empty
    with pytest.raises(JournalDamagedError):
        runs.open(tmp_path / "torn")
    rl.close()


def _fields(event):
    return {name: getattr(event, name) for name in event.__struct_fields__[1:]}


def test_a_run_says_that_it_is_rl_whatever_its_loop_is_named(tmp_path):
    for trainer, code_name in (("rl", "loop"), ("train", "rl_training")):
        run = ScriptedRun(tmp_path / trainer, kind="train")
        started = run.state.drivers[0].started
        started = replace(started, code_name=code_name, spec=replace(started.spec, trainer=trainer))
        run.emit(ev.DriverStarted, **_fields(started))
        run.close(None)
        assert runs.open(tmp_path / trainer).kind == trainer
    assert runs.open(tmp_path / "rl").episodes["reward"].empty
    with pytest.raises(ValueError, match="Only an RL run has episodes"):
        runs.open(tmp_path / "train").read_episodes()


def test_runs_are_read_from_a_bucket_and_through_a_filesystem(bucket, tmp_path):
    for name in ("mon", "tue"):
        mixed(f"{bucket.uri}/{name}").close()
    mixed(tmp_path / "wed").close()
    here = pyarrow.fs.SubTreeFileSystem(str(tmp_path.parent), pyarrow.fs.LocalFileSystem())

    listed = runs.list(bucket.uri)
    assert listed[["name", "best"]].values.tolist() == [["mon", 3], ["tue", 3]]
    assert list(runs.list(tmp_path.name, storage_filesystem=here)["name"]) == ["wed"]
    wednesday = runs.open(f"{tmp_path.name}/wed", storage_filesystem=here)
    assert list(runs.compare(*listed["path"], wednesday).summary["best"]) == [3, 3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_each_best_is_set_against_the_compute_spent_by_then(tmp_path, seed):
    rng, expected = random.Random(seed), {}
    for name, ranks in (("a", 1), ("b", 3)):
        run, jobs = ScriptedRun(tmp_path / name, "loss"), {}
        plans = [(start := rng.uniform(0, 20), start + rng.uniform(1, 9), rng.random()) for _ in range(8)]
        for t, plan in sorted((t, it) for it in plans for t in it[:2]):
            run.now = lambda t=t: 1000 + t
            if plan in jobs:
                run.report(jobs[plan], {"loss": plan[2]})
                run.finish(jobs[plan])
            else:
                jobs[plan] = run.start(run.submit({}, ranks))
        run.close()
        expected[name] = [
            (
                ranks * sum(max(0, min(end, t) - start) for start, end, _ in plans),
                min(loss for _, end, loss in plans if end <= t),
            )
            for t in sorted(end for _, end, _ in plans)
        ]
    compared = runs.compare(tmp_path / "a", tmp_path / "b")

    least = min(steps[-1][0] for steps in expected.values())
    for row, steps in zip(compared.summary.itertuples(), expected.values(), strict=True):
        first_seen = {best: cost for cost, best in reversed(steps)}
        progress = compared.progress[compared.progress["name"] == row.name]
        assert dict(zip(progress["best"], progress["cpu_s"], strict=True)) == pytest.approx(first_seen)
        assert (row.cpu_s, row.best) == pytest.approx(steps[-1])
        within = min((best for cost, best in steps if cost <= least), default=None)
        assert cells([row.best_at_equal_compute]) == [within]


def test_another_metric_ranks_the_runs_and_leaves_an_open_run_alone(tmp_path):
    mixed(tmp_path / "a").close()
    other = ScriptedRun(tmp_path / "b", "eval/acc", "max")
    other.trial({}, {"eval": {"acc": 0.75}, "loss": 8})
    other.close()
    first = runs.open(tmp_path / "a")

    unlike = runs.compare(first, tmp_path / "b")
    assert list(unlike.summary["best"]) == [3, 0.75] and "no metric in common" in repr(unlike)
    assert unlike.summary["best_at_equal_compute"].isna().all()
    assert list(runs.compare(first, tmp_path / "b", metric="eval/acc").summary["best"]) == [0.5, 0.75]
    assert list(runs.compare(first, tmp_path / "b", metric="loss", mode="max").summary["best"]) == [5, 8]
    assert (first.metric, first.best) == ("loss", 3)


def test_bad_input_is_named(tmp_path, command):
    a, b = tmp_path / "a", tmp_path / "b"
    for folder in (a, b):
        mixed(folder).close()
    for arguments, said in (
        (["list", tmp_path / "absent"], "There is no folder"),
        (["compare", a], "two runs or more"),
        (["compare", a, f"{a}/"], "given twice"),
        (["compare", a, tmp_path / "c"], "Runs nearby"),
        (["compare", a, b, "--metric", "los", "--mode", "min"], "Did you mean 'loss'"),
        (["compare", a, b, "--metric", "eval/acc"], "Give a mode"),
        (["compare", a, b, "--mode", "low"], "'min' or 'max'"),
    ):
        status, out, error = command(*arguments)
        assert (status, out) == (2, "") and said in error
    with pytest.raises(NotARunError):
        runs.open(tmp_path)
    with pytest.raises(TypeError, match="one folder"):
        runs.compare([a, b])


class Marks:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


def test_nothing_from_a_run_is_executed_without_trust(tmp_path):
    for name in ("a", "b"):
        run = ScriptedRun(tmp_path / name, "loss")
        run.trial({"model": Marks(tmp_path / "mark")}, {"loss": 1})
        run.close()
    run = runs.open(tmp_path / "a")

    assert "Marks" in repr(run.trials["config/model"][0]) and len(run.curves) == 1 and run._repr_html_()
    assert len(runs.list(tmp_path)) == 2 and runs.compare(run, tmp_path / "b").differences.empty
    assert not (tmp_path / "mark").exists()
    assert len(runs.open(tmp_path / "a", trust=True).trials) == 1 and (tmp_path / "mark").exists()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_runs_open_with_their_secrets_hidden(tmp_path, command, version):
    root = shutil.copytree(STORED / version, tmp_path / version)
    first, compared = runs.open(root / "reused/sweep-1"), (root / "reused/sweep-1", root / "tune")
    shown = [first.trials.to_csv(), first.curves.to_csv(), first._repr_html_(), runs.list(root).to_csv()]
    shown += [command("compare", *compared, "--json")[1], runs.compare(*compared)._repr_html_()]

    assert first.name == "reused/sweep-1" and "<hidden> was refused" in first.trials["error"][1]
    assert "not-a-real-key" not in "".join(shown)
    assert list(runs.open(root / "train").curves["score"]) == [10, 20, 30]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_a_notebook_and_on_a_terminal(tmp_path, command):
    mixed(folder := tmp_path / MARKUP, MARKUP).close()
    mixed(tmp_path / "plain").close()
    run, analysis = runs.open(folder), tune.ExperimentAnalysis(folder)
    results = tune.ResultGrid(analysis)
    analysis.trials = analysis.trials[2:]
    compared = runs.compare(run, tmp_path / "plain")

    for shown in (run, run.why(), results, results[0], results[2], tune.ResultGrid(analysis), compared):
        page = Page(shown._repr_html_())
        assert "img" not in page.tags and "<img src=x" in page.text and "\x1b" not in page.text, shown
    for arguments in (("list", tmp_path), ("compare", folder, tmp_path / "plain")):
        assert "\\x1b[2J" in (out := command(*arguments)[1]) and "\x1b" not in out

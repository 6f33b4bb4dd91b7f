"""`trialhead timeline`, on real runs whose events are put in a known order."""

import itertools
import json
import shutil
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from trialhead.train.v2.api.data_parallel_trainer import DataParallelTrainer

import trialhead
from tests.support.polling import wait_until
from tests.support.scripted_run import ScriptedRun, failure_of
from tests.support.sweeps import report_saved, sweep
from trialhead import train, tune
from trialhead._model import events as ev
from trialhead._model.specs import Reason


def lanes_of(command, run):
    file = Path(tempfile.mkdtemp(dir=run.parent), "trace.json")
    status, out, _ = command("timeline", run, "-o", file)
    assert status == 0 and str(file) in out
    events = json.loads(file.read_text())["traceEvents"]
    names = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    lanes = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            lanes[names[event["tid"]]].append(event)
    for spans in lanes.values():
        assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    return lanes


def seconds(spans, phase):
    return sum(span["dur"] for span in spans if span["name"] == phase) / 1e6


def fit(folder, loop, workers):
    trialhead.init(num_cpus=workers)
    scaling, config = train.ScalingConfig(num_workers=workers), train.RunConfig("run", str(folder))
    DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()
    return folder / "run"


def test_trials_take_turns_in_as_many_lanes_as_ran_at_once(command, tmp_path):
    def trainable(config):
        time.sleep(0.05)
        report_saved({"x": config["x"]})

    trialhead.init(num_cpus=2)
    sweep(tmp_path, trainable, {"x": tune.grid_search(list(range(6)))})
    lanes = lanes_of(command, tmp_path / "run")

    assert {name for name in lanes if not name.startswith("queue")} == {"slot 0", "slot 1"}
    phases = defaultdict(list)
    for span in sorted((span for spans in lanes.values() for span in spans), key=lambda it: it["ts"]):
        phases[span["args"]["trial"]].append(span["name"])
    assert len(phases) == 6
    assert all(each[-4:] == ["start-up", "user code", "upload", "user code"] for each in phases.values())
    assert phases[max(phases)][0] == "waiting"


def test_a_rank_that_waits_for_a_slow_one_shows_it_as_a_barrier(command, tmp_path):
    def loop():
        for step in range(2):
            if train.get_context().get_world_rank() == 0:
                (tmp_path / f"arriving-{step}").touch()
            else:
                wait_until((tmp_path / f"arriving-{step}").exists)
                time.sleep(0.8)
            report_saved({"step": step}, train.report)

    lanes = lanes_of(command, fit(tmp_path, loop, 2))
    assert seconds(lanes["rank 0"], "barrier") > 0.8 and seconds(lanes["rank 1"], "barrier") == 0
    assert seconds(lanes["rank 1"], "user code") >= 1.6
    assert all([it["name"] for it in lanes[rank]].count("upload") == 2 for rank in ("rank 0", "rank 1"))


def test_an_upload_that_training_did_not_wait_for_has_its_own_lane(command, tmp_path):
    def upload(checkpoint, name):
        wait_until((tmp_path / "went-on").exists)
        shutil.copytree(checkpoint.path, tmp_path / "run" / name)
        return train.Checkpoint(str(tmp_path / "run" / name))

    def loop():
        (tmp_path / "saved").mkdir()
        (tmp_path / "saved" / "weights").write_text("1")
        options = {"checkpoint_upload_mode": train.CheckpointUploadMode.ASYNC, "checkpoint_upload_fn": upload}
        train.report({"step": 0}, train.Checkpoint.from_directory(tmp_path / "saved"), **options)
        time.sleep(0.3)
        train.report({"step": 1})
        (tmp_path / "went-on").touch()

    lanes = lanes_of(command, fit(tmp_path, loop, 1))
    assert seconds(lanes["upload 0"], "upload") >= 0.3
    assert [span["name"] for span in lanes["rank 0"]] == ["start-up", "user code"]


def test_a_live_run_is_shown_up_to_now_and_a_killed_one_up_to_its_last_event(command, tmp_path):
    run = ScriptedRun(tmp_path / "run")
    run.start(run.submit())
    last_event_s = run.state.drivers[-1].last_event_at - run.state.created.t
    time.sleep(0.2)
    assert seconds(lanes_of(command, tmp_path / "run")["slot 0"], "user code") >= 0.2
    run.close(outcome=None)
    last = lanes_of(command, tmp_path / "run")["slot 0"][-1]
    assert last["ts"] + last["dur"] == round(last_event_s * 1e6)


def test_bad_input_is_named(command, tmp_path):
    ScriptedRun(tmp_path / "run").close()
    for name in ("timeline", "report"):
        status, _, error = command(name, tmp_path / "run", "-o", tmp_path / "nowhere" / "file")
        assert status == 2 and "nowhere/file" in error and "folder that exists" in error
        status, _, error = command(name, tmp_path / "rum", "-o", tmp_path / "file")
        assert status == 2 and f"Runs nearby: {tmp_path / 'run'}" in error
    assert not (tmp_path / "file").exists()


def test_a_restore_leaves_the_past_as_it_was(command, tmp_path):
    run = ScriptedRun(tmp_path / "run")
    run.now = itertools.count(time.time()).__next__
    gang, queued = run.start(run.submit(ranks=2)), run.submit()
    for step in (1, 2):
        run.emit(ev.Reported, gang.id, step, {}, 0.25, step, barrier_s=(0.5, 0.0))
    run.fail(gang, failure_of(OSError()), retry=True)
    run.emit(ev.DriverStopped, "interrupted", Reason("interrupted", "Ctrl-C"))
    before = [span for spans in lanes_of(command, tmp_path / "run").values() for span in spans]
    assert seconds(before, "barrier") == 1 and seconds(before, "waiting") > 5

    run.start_driver()
    run.report(run.start(gang), {})
    run.finish(gang)
    run.finish(run.start(queued))
    run.close()
    after = [span for spans in lanes_of(command, tmp_path / "run").values() for span in spans]
    end = max(span["ts"] + span["dur"] for span in before)
    past = [
        [(it["ts"], it["dur"], it["name"]) for it in spans if it["ts"] < end] for spans in (before, after)
    ]
    assert sorted(past[0]) == sorted(past[1])

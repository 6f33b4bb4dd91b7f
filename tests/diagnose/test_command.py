"""`trialhead why` as a command: its output, bad input, damage, and users' text."""

import os
import shutil
import sys

import pexpect
import pytest

from tests.diagnose.reading import command, json_of
from tests.support.gangs import fit
from tests.support.scripted_run import history_of
from tests.support.sweeps import report_saved, sweep
from trialhead import train, tune
from trialhead._core.recovery import events_after_a_kill
from trialhead._diagnose import Facts, diagnose
from trialhead._journal import read_journal
from trialhead._storage import open_storage
from trialhead.tune.schedulers import ASHAScheduler

NASTY = "[bold red]x[/] \x1b[2J\x1b]0;title\x07\r\u202e"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has an error, a warning and remarks, each of which quotes the user's text."""
    folder, nasty = tmp_path_factory.mktemp("command"), NASTY

    def trainable(config):
        for step in range(1, 3):
            report_saved({"loss": 1, "acc": config[nasty] * step})
        if config[nasty] == 5:
            raise ValueError(f"{nasty}\nWARNING forged")

    sweep(
        folder,
        trainable,
        {nasty: tune.grid_search(range(6))},
        metric="loss",
        mode="min",
        scheduler=ASHAScheduler(),
        trial_name_creator=lambda trial: nasty + trial.trial_id[-1],
        trial_dirname_creator=lambda trial: trial.trial_id,
        checkpoint_config=tune.CheckpointConfig(num_to_keep=1),
        verbose=0,
    )
    return folder / "run"


def test_json_has_every_part_of_each_finding_worst_first(run, capfd):
    findings = json_of(capfd, "why", run)["findings"]
    assert [(it["severity"], it["code"]) for it in findings[:3]] == [
        ("error", "trial-error"),
        ("warning", "identical-results"),
        ("info", "checkpoint-deleted"),
    ]
    assert all(it["summary"] and it["evidence"] and it["fix"] for it in findings[:3])
    assert findings[1]["facts"]["keys"] == [NASTY]


def test_python_prints_what_the_command_does(run, capfd):
    status, out, err = command(capfd, "why", run)
    assert (status, err) == (0, "")
    title, _, rest = out.partition("\n\n")
    assert "6 trials: 5 finished, 1 failed" in title and rest.endswith("1 error, 1 warning.\n")
    assert f"{tune.ResultGrid(tune.ExperimentAnalysis(str(run))).why()}\n" == rest


@pytest.mark.parametrize("verb", ["why", "status"])
def test_users_text_stays_text_in_a_terminal(run, verb):
    env = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", "PYTHONUTF8": "1", "COLUMNS": "200"}
    arguments = ["-m", "trialhead", verb, str(run)]
    with pexpect.spawn(sys.executable, arguments, env=env, encoding="utf-8", timeout=120) as child:
        seen = child.read().replace("\r\n", "\n")
    assert "\x1b[31m" in seen and r"[bold red]x[/] \x1b[2J" in seen
    assert not any(code in seen for code in ("\x1b[2J", "\x1b]", "\x07", "\r", "\u202e", "\nWARNING forged"))


def test_another_metric_can_be_judged(run, capfd):
    findings = json_of(capfd, "why", run, "--metric", "acc", "--mode", "max")["findings"]
    assert "identical-results" not in {it["code"] for it in findings}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--mode", "up"], "'up'"),
        (["--metric", "acc"], "--mode"),
        (["--metric", "ac", "--mode", "max"], "acc and loss"),
    ],
)
def test_a_wrong_option_is_named(run, capfd, options, named):
    status, out, err = command(capfd, "why", run, *options)
    assert (status, out) == (2, "") and named in err


@pytest.mark.parametrize("path", ["../rum", "..", "_trialhead", "_trialhead/journal"])
def test_a_path_that_is_no_run_lists_the_runs_nearby(run, capfd, path):
    status, out, err = command(capfd, "why", run / path)
    assert (status, out) == (2, "") and f"Runs nearby: {run}" in err


def test_a_file_is_no_run(run, tmp_path, capfd):
    (tmp_path / "notes.txt").touch()
    status, _, err = command(capfd, "why", tmp_path / "notes.txt")
    assert status == 2 and "notes.txt" in err


def damaged_copy(run, folder, change):
    shutil.copytree(run, folder / "run")
    [segment] = (folder / "run/_trialhead/journal").iterdir()
    segment.write_bytes(change(segment.read_bytes()))
    return folder / "run", segment


def test_a_damaged_run_shows_what_can_be_read_and_says_what_cannot(run, tmp_path, capfd):
    copy, segment = damaged_copy(run, tmp_path, lambda data: data.replace(b"DriverStopped", b"DriverStoppad"))
    answer = json_of(capfd, "why", copy)
    damage, *others = answer["findings"]
    assert (answer["state"], damage["code"]) == ("damaged", "damaged-run")
    assert str(segment) in damage["evidence"][0] and "6 trials" in damage["evidence"][-1]
    found = {it["code"] for it in others}
    assert "trial-error" in found and "interrupted" not in found


@pytest.mark.parametrize("change", [lambda data: b"", lambda data: b"\0" * 500, lambda data: data[:3000]])
def test_a_journal_of_which_little_is_left_is_still_answered_for(run, tmp_path, capfd, change):
    copy, _ = damaged_copy(run, tmp_path, change)
    status, out, _ = command(capfd, "why", copy)
    assert status == 0 and "ERROR damaged-run" in out
    status, out, err = command(capfd, "status", copy)
    assert status == 2 and ": damaged" in out and "journal is damaged" in err


def test_every_moment_of_a_run_can_be_explained_live_or_after_a_kill(run):
    events = list(read_journal(open_storage(run)))
    for count in range(1, len(events) + 1):
        run = history_of(events[:count])
        assert "interrupted" not in {it.code for it in diagnose(run, Facts(), events[-1].t + 3600)}
        for event in events_after_a_kill(run.state):
            run.apply(event)
        assert "interrupted" in {it.code for it in diagnose(run, Facts(outcome="interrupted"), 0.0)}


def test_training_that_failed_is_not_called_finished(tmp_path, capfd):
    with pytest.raises(train.TrainingFailedError):
        fit(str(tmp_path), lambda: 1 / 0, workers=1)
    assert "run failed after" in capfd.readouterr().out
    assert {json_of(capfd, verb, tmp_path / "run")["state"] for verb in ("why", "status")} == {"failed"}

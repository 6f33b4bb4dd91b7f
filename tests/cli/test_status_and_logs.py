import json
import math
import subprocess
import sys
from fractions import Fraction

import pytest

from tests.support.scripted_run import RESUME_CALL, ScriptedRun, failure_of
from trialhead._cli import main
from trialhead._exporters import Exporter


@pytest.fixture
def command(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def run(tmp_path):
    """Live: one trial finished, one failed, two hold both CPUs, and one waits."""
    run = ScriptedRun(tmp_path, "loss")
    views = Exporter(run.view, [], None)
    finished = run.trial({"ratio": Fraction(1, 3)}, {"loss": 0.25})
    views.output(finished, 0, "stdout", b"first\n\x1b[2Jsecond\n")
    run.fail(run.start(run.submit()), failure_of(ValueError("bad shard")))
    for loss in (math.nan, math.inf):
        run.report(run.start(run.submit()), {"loss": loss})
    run.submit()
    views.close()
    yield run
    run.close(outcome=None)


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_status_of_a_live_run_says_what_waits_for_what(run, tmp_path, command):
    code, out, _ = command("status", tmp_path, "--json")
    status = strict_json(out)
    trials = status["trials"]
    assert (code, status["state"], status["best_trial"]) == (0, "running", "abc_00000")
    assert [trial["state"] for trial in trials] == ["TERMINATED", "ERROR", "RUNNING", "RUNNING", "PENDING"]
    assert trials[0]["config"] == {"ratio": "Fraction(1, 3)"} and trials[0]["last_result"]["loss"] == 0.25
    assert trials[2]["last_result"]["loss"] is None and trials[2]["waiting_for"] is None
    assert "1 CPU" in trials[4]["waiting_for"] and "abc_00002" in trials[4]["waiting_for"]

    _, out, _ = command("status", tmp_path)
    assert "loss=0.25 in trial abc_00000" in out and "abc_00004 waits for 1 CPU" in out and "bad shard" in out


def test_status_of_a_killed_run_shows_nothing_running_and_how_to_resume(run, tmp_path, command):
    run.close(outcome=None)
    status = strict_json(command("status", tmp_path, "--json")[1])
    assert status["state"] == "interrupted" and "RUNNING" not in {t["state"] for t in status["trials"]}
    assert RESUME_CALL in command("status", tmp_path)[1]


def test_status_lists_every_trial_when_asked(run, tmp_path, command):
    for _ in range(30):
        run.trial({})
    assert "and 15 more" in command("status", tmp_path)[1]
    assert all(job in command("status", tmp_path, "--all")[1] for job in run.state.jobs)


def test_logs_shows_output_and_tracebacks(run, tmp_path, command):
    code, out, _ = command("logs", tmp_path)
    assert code == 0 and "first\nsecond\n" in out and "line 7, in objective" in out
    for name in ("abc_00001", "1", "00001", "objective_abc_00001", f"{tmp_path}/objective_abc_00001/"):
        out = command("logs", tmp_path, name)[1]
        assert "bad shard" in out and "first" not in out
    assert command("logs", tmp_path, 0, "--tail", 1)[1] == "==> trial abc_00000 <==\nsecond\n"
    assert "Nothing was printed" in command("logs", tmp_path, 4)[2]


def test_a_training_run_shows_its_reports_and_each_ranks_output(tmp_path, command):
    run = ScriptedRun(tmp_path, kind="train")
    job, views = run.start(run.submit(ranks=2)), Exporter(run.view, [], None)
    run.report(job, {"loss": 0.125})
    views.output(job, 1, "stderr", b"hello\n")
    run.finish(job)
    views.close()
    run.close()
    assert "0.125" in command("status", tmp_path)[1]
    assert command("logs", tmp_path)[1] == "==> rank 1 <==\nhello\n"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["status", "{}/nowhere"], "nowhere"),
        (["status", "{}/.."], "not a trialhead run"),
        (["status"], "RUN'. See `trialhead status --help`"),
        (["status", "{}", "--jsno"], "--jsno"),
        (["stats"], "stats"),
        (["logs", "{}", "99"], "abc_00000"),
        (["logs", "{}", "abc"], "several"),
        (["demo", "--trials", "0"], "--trials"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(run, tmp_path, command, arguments, named):
    code, out, err = command(*(argument.format(tmp_path) for argument in arguments))
    assert (code, out, err.count("\n")) == (2, "", 1) and named in err


def test_a_damaged_journal_is_not_shown_as_a_shorter_run(run, tmp_path, command):
    run.close()
    for file in (tmp_path / "_trialhead" / "journal").iterdir():
        file.write_bytes(file.read_bytes().replace(b"bad shard", b"sad shard", 1))
    code, out, err = command("status", tmp_path)
    assert code == 2 and "damaged" in err
    assert out.startswith("sweep: damaged") and "loss=0.25" in out and RESUME_CALL not in out
    assert strict_json(command("status", tmp_path, "--json")[1])["state"] == "damaged"


def test_reading_a_run_unpickles_nothing_and_imports_nothing_heavy(run, tmp_path):
    run.close()
    script = """
import sys
from trialhead._cli.app import run
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
for command in (["status"], ["status", "--json"], ["logs"]):
    assert run([*command, sys.argv[1]]) == 0
assert any("journal" in path for path in opened) and not any(path.endswith(".pkl") for path in opened)
assert not {"numpy", "pandas", "pyarrow", "sklearn", "trialhead.tune"} & set(sys.modules)
"""
    assert list(tmp_path.rglob("*.pkl"))
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_command_that_cannot_read_rays_folder_names_one_that_can(tmp_path, command):
    (tmp_path / "tuner.pkl").touch()
    code, _, err = command("logs", tmp_path)
    assert code == 2 and "Ray wrote this folder" in err and f"trialhead why {tmp_path}" in err

import io
import math
import sys
import time

import pytest

from tests.support.scripted_run import RESUME_CALL, ScriptedRun, failure_of
from trialhead._model import events as ev
from trialhead._model.resources import Wait
from trialhead._model.specs import Reason
from trialhead._present.progress import make_progress, screens
from trialhead._present.progress.frame import Framer
from trialhead._present.progress.notebook import table_html


@pytest.fixture
def watch(tmp_path):
    def watch(verbose=2, table=True, metric="loss", **settings):
        run = ScriptedRun(tmp_path, metric, journal=False, **settings)
        progress = make_progress(run.view, verbose, table)
        run.observers.append(progress)
        progress.start()
        return run, progress

    return watch


def closing(run, progress, capsys, outcome="finished"):
    run.close(outcome)
    progress.close()
    return "".join(capsys.readouterr())


def test_the_summary_has_the_counts_the_best_config_and_where_results_are(watch, capsys, tmp_path):
    run, progress = watch(planned_jobs=10)
    for x, loss in enumerate((math.nan, 0.5, 0.2)):
        run.trial({"x": x}, {"loss": loss})
    job = run.start(run.submit({"x": 3}))
    run.report(job, {"loss": 9})
    run.stop(job)
    run.emit(ev.SearchEnded, Reason("searcher", "Mine had no more configs"))
    text = closing(run, progress, capsys)
    assert "4 trials: 3 finished, 1 stopped early" in text
    assert "loss=0.2 in trial abc_00002" in text and "{'x': 2}" in text
    assert "4 of 10 trials ran: Mine had no more configs" in text
    assert str(tmp_path) in text and RESUME_CALL not in text


def test_an_interrupted_run_says_how_to_resume_and_why_nothing_is_best(watch, capsys):
    run, progress = watch()
    run.trial({}, {"loss": math.nan})
    run.trial({}, {"loss": math.nan})
    text = closing(run, progress, capsys, "interrupted")
    assert RESUME_CALL in text and "NaN in all 2 trials" in text


@pytest.mark.parametrize(
    ("verbose", "table", "expected"),
    [
        (0, True, "note"),
        (1, True, "note error summary"),
        (2, False, "note error summary"),
        (2, True, "note error summary table"),
        (3, True, "note error summary table reports"),
    ],
)
def test_each_level_says_more(watch, capsys, verbose, table, expected):
    run, progress = watch(verbose, table)
    run.emit(ev.Noted, "warning", Reason("identical-configs", "All configs are the same."))
    run.trial({"x": 1}, {"loss": 1})
    run.fail(run.start(run.submit()), failure_of(ValueError()))
    progress.tick()
    text = closing(run, progress, capsys)
    marks = {
        "note": "Warning: All",
        "error": "Traceback",
        "summary": "Best",
        "table": "iter",
        "reports": "report 1",
    }
    assert [name for name, mark in marks.items() if text.count(mark) == 1] == expected.split()
    assert (text.count("\n") > 1) == bool(verbose)


def test_each_distinct_error_is_shown_once_with_what_happens_next(watch, capsys):
    run, progress = watch()
    job = run.start(run.submit({"x": 1}))
    run.report(job, {"loss": 1}, checkpoint=True)
    run.fail(job, failure_of(OSError("flaky")), retry=True)
    for shard in range(50):
        run.fail(run.start(run.submit()), failure_of(ValueError(f"shard {shard}")))
    text = closing(run, progress, capsys)
    assert text.count("Traceback") == 2 and text.count("ValueError") < 8
    assert "Trial abc_00000 (x=1) failed and will be retried from checkpoint_000000" in text
    assert "Trial abc_00001 failed and is not retried" in text
    assert "ValueError: shard 0 (trial abc_00001 and 49 more)" in text


def test_output_comes_in_whole_lines_even_when_silent(watch, capsys):
    run, progress = watch(verbose=0)
    first, second = run.start(run.submit()), run.start(run.submit())
    progress.output(first, 0, "stdout", b"caf\xc3")
    progress.output(second, 0, "stdout", b"\x1b[31mred\x1b[0m\r\n 10%\r 50%\r100%")
    progress.output(first, 0, "stdout", b"\xa9\n")
    progress.output(first, 0, "stderr", b"oops\n")
    run.finish(second)
    out, err = capsys.readouterr()
    assert out == "(abc_00001) red\n(abc_00000) café\n(abc_00001) 100%\n" and err == "(abc_00000) oops\n"


def test_a_debugger_has_the_terminal_to_itself(watch, capsys):
    run, progress = watch()
    job = run.start(run.submit())
    capsys.readouterr()
    with progress.suspended():
        progress.output(job, 0, "stdout", b"meanwhile\n")
        assert capsys.readouterr().out == ""
    assert "meanwhile" in capsys.readouterr().out


def test_users_text_stays_text(watch, capsys):
    hostile = "\x1b[2J<b>\x9b"
    run, progress = watch(verbose=3, metric=hostile)
    job = run.start(run.submit({hostile: hostile}, name=hostile))
    run.report(job, {hostile: 1, "text": hostile})
    run.emit(ev.Noted, "info", Reason("note", hostile))
    run.fail(job, failure_of(ValueError(hostile)))
    html = table_html(Framer(run.view, 0).frame(1, 5).table)
    text = closing(run, progress, capsys)
    assert "\x1b" not in text and "\x9b" not in text and r"\x1b[2J<b>" in text
    assert "<b>" not in html and "&lt;b&gt;" in html


def test_a_log_gets_occasional_lines(watch, capsys, monkeypatch):
    monkeypatch.setattr(screens, "FIRST_LINE_S", 0)
    run, progress = watch(planned_jobs=4)
    run.trial({"x": 1}, {"loss": 0.25})
    run.emit(ev.JobWaiting, run.submit().id, Wait("autoscaler", "a GPU node"))
    monkeypatch.setattr(screens, "FIRST_LINE_S", 1000)
    for _ in range(100):
        progress.tick()
    _, wait, line = capsys.readouterr().out.splitlines()
    assert wait == "Waiting for a GPU node."
    assert "1/4 done" in line and "loss=0.25" in line and "x=1" in line and "waiting for a GPU node" in line


def test_time_left_follows_the_pace_or_the_budget(tmp_path):
    for budget, left in ((None, "about 30 s left"), (15, "about 5 s left")):
        run = ScriptedRun(tmp_path, journal=False, planned_jobs=4, time_budget_s=budget)
        began = run.state.drivers[0].started.t
        framer = Framer(run.view, began)
        run.trial({})
        assert left in framer.frame(began + 10, 0).clock


def test_a_frame_shows_the_running_and_the_best_of_many_trials(tmp_path):
    run = ScriptedRun(tmp_path, "loss", journal=False)
    for x in range(500):
        run.trial({"x": x}, {"loss": abs(x - 250.25)})
    run.start(run.submit({"x": 500}))
    table = Framer(run.view, 0).frame(time.time(), 4).table
    assert [row[2] for row in table.rows()] == ["x", "500", "250", "251", "249"]
    assert (table.looks[:2], table.hidden) == (["running", "best"], 497)
    assert table.within(20).rows()[0] == ("trial", "loss")


def test_failures_get_a_row_and_are_counted_among_those_that_are_done(tmp_path):
    run = ScriptedRun(tmp_path, "loss", journal=False, planned_jobs=40)
    run.fail(run.start(run.submit({"x": -1})), failure_of(ValueError("bad")))
    for x in range(30):
        run.trial({"x": x}, {"loss": x})
    run.start(run.submit({"x": 30}))
    frame = Framer(run.view, 0).frame(time.time(), 5)
    assert frame.counts == "31/40 done (1 failed), 1 running"
    assert frame.table.looks == ["running", "best", "finished", "finished", "failed"]


def test_training_shows_its_reports_and_ranks(watch, capsys):
    run, progress = watch(metric=None, kind="train")
    job = run.start(run.submit(ranks=2))
    run.report(job, {"loss": 0.5}, checkpoint=True)
    progress.output(job, 1, "stdout", b"hello\n")
    run.fail(job, failure_of(ValueError("bad"), rank=1))
    text = closing(run, progress, capsys, "failed")
    assert "(rank 1) hello" in text and "Worker 1 failed" in text
    assert "report 1: loss=0.5" in text and "checkpoint_000000" in text and "trial " not in text.lower()


def test_a_narrow_or_closed_stream_does_not_end_the_run(watch, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    run, progress = watch()
    progress.output(run.start(run.submit()), 0, "stdout", "é\n".encode())
    assert rb"\xe9" in stream.buffer.getvalue()
    stream.close()
    progress.close()

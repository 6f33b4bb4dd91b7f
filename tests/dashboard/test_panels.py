"""What the panels say stays true when they thin, merge and rank."""

import json
import math
import random
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import pytest

from tests.support.scripted_run import ScriptedRun
from trialhead import runs
from trialhead._cli.steer import _parsed
from trialhead._dashboard.answers import encode
from trialhead._dashboard.follow import FollowedRun
from trialhead._dashboard.panels import PANELS, resources, timeline
from trialhead._dashboard.report import report_html
from trialhead._driver.failures import describe_death
from trialhead._engines.protocol import Exit
from trialhead._history.logs import EARLIER_PART, log_path
from trialhead._journal import codec
from trialhead._model import events as ev
from trialhead._model.resources import ProcessMemory
from trialhead._present.literals import cell
from trialhead._present.plots.common import readable_range
from trialhead._present.plots.importance import importance
from trialhead._present.timeline import Span
from trialhead._storage import open_storage


def ask(scripted, panel, **query):
    return PANELS[panel](FollowedRun(scripted.view.storage), query)


def test_importance_finds_what_matters_despite_an_outlier_and_an_interaction():
    rng = random.Random(0)
    table = [[rng.random(), rng.uniform(-1, 1), rng.choice([-1, 1]), rng.random()] for _ in range(300)]
    scores = [1e30] + [b * c + rng.gauss(0, 0.1) for _, b, c, _ in table[1:]]
    noise, first, second, more_noise = importance(table, scores)["shares"]
    assert min(first, second) > 0.35 and noise + more_noise < 0.1


@pytest.mark.parametrize("seed", range(3))
def test_importance_does_not_depend_on_how_choices_are_spelt(tmp_path, seed):
    """Two equal halves hold 3/4 of the variance of a ranking, and x orders each half."""
    rng, run = random.Random(seed), ScriptedRun(tmp_path, "loss")
    for _ in range(100):
        config = {"model": rng.choice("abcdefgh"), "x": rng.random(), "idle": rng.choice("abcdefghijkl")}
        run.trial(config, {"loss": (config["model"] in "aceg") + config["x"] / 10})
    run.close()
    answer = ask(run, "parameters", metric="loss")
    shares = dict(zip((it["name"] for it in answer["axes"]), answer["importance"]["shares"], strict=True))
    assert shares == pytest.approx({"model": 0.75, "x": 0.25, "idle": 0}, abs=0.08)


def test_importance_is_withheld_where_it_would_be_noise():
    rng = random.Random(0)
    table = [[rng.random(), rng.random()] for _ in range(80)]
    assert importance(table, [rng.random() for _ in table])["shares"] is None
    few = [importance(table[:20], [rng.random() for _ in range(20)]) for _ in range(40)]
    assert any(it["explained"] > 0.1 and not it["shares"] for it in few)
    assert sum(bool(it["shares"]) for it in few) <= 1
    assert importance(table, [1.0] * 80)["shares"] is None
    assert importance(table[:10], [a for a, _ in table[:10]])["explained"] is None


def test_a_thinned_curve_keeps_its_spikes_and_its_ends(tmp_path):
    run = ScriptedRun(tmp_path, "loss")
    run.trial({}, *({"loss": {1234: 99, 2001: -99}.get(step, 1 / step)} for step in range(1, 3001)))
    run.close()
    (curve,) = ask(run, "curves", metric="loss")["data"][0]["lines"]
    assert len(curve["x"]) <= 1000 and (curve["x"][0], curve["x"][-1]) == (1, 3000)
    assert {(1234, 99), (2001, -99)} <= set(zip(curve["x"], curve["y"], strict=True))


def test_a_curve_keeps_its_digits_and_says_what_it_can_not_draw(tmp_path):
    run, odd = ScriptedRun(tmp_path, "loss"), dict.fromkeys(range(1, 1000, 2), math.nan)
    odd |= {500: 9, 2000: math.inf, 2003: math.nan}
    run.trial({}, *({"loss": odd.get(step, 1 - step * 1e-11)} for step in range(1, 3001)))
    run.close()
    answer = ask(run, "curves", metric="loss")
    (curve,) = answer["data"][0]["lines"]
    assert {(500, 9), (2000, None), (3000, 0.99999997)} <= set(zip(curve["x"], curve["y"], strict=True))
    assert "NaN or infinity is left out of 1 curve" in answer["note"]


def test_a_trainer_s_best_is_its_best_report_as_in_the_list_of_runs(tmp_path):
    run = ScriptedRun(tmp_path, "loss", kind="train")
    run.trial({}, {"loss": 3.5}, {"loss": 0.5}, {"loss": 1.5})
    run.close()
    assert ask(run, "head")["best"]["value"] == runs.open(tmp_path).best == 0.5


def test_merged_spans_keep_each_phase_s_share():
    spans = []
    for second in range(5000):
        spans += [
            Span(second, second + 0.1, "start-up", None, 1),
            Span(second + 0.1, second + 0.8, "user code", None, 1),
        ]
    seconds = Counter()
    for start, end, phase in timeline._sliced(spans, 0, 5000, 200):
        seconds[phase] += end - start
    assert seconds == pytest.approx({"start-up": 500, "user code": 3500}, abs=30)


def test_merged_use_keeps_its_mean():
    levels = resources._level([(second, second + 0.25, 2) for second in range(3000)], 3000)["level"]
    assert len(levels) <= resources.MAX_STEPS + 1 and levels == pytest.approx([0.5] * len(levels))


def test_memory_is_split_by_process_with_the_rest_accounted_for(tmp_path):
    run = ScriptedRun(tmp_path, kind="train")
    job = run.start(run.submit(ranks=2))
    largest = (
        ProcessMemory(101, "python", 50),
        ProcessMemory(7, "loader", 30),
        ProcessMemory(100, "python", 10),
    )
    run.emit(ev.MemorySampled, job.id, 100, largest)
    run.close()
    (shown,) = ask(run, "memory")["trials"]
    assert [name for name, _ in shown["processes"]] == [
        "rank 0",
        "rank 1",
        "loader (pid 7)",
        "other processes",
    ]
    assert shown["attempts"][0]["sizes"] == [(10,), (50,), (30,), (10,)]


@pytest.mark.parametrize("kind", ["tune", "train"])
def test_every_panel_takes_odd_values_and_an_empty_run(tmp_path, kind):
    odd = [math.nan, math.inf, 2**80, -0.0, 1e308, None, True, "\ud800"]
    odd += [(1, 2), {1: {2: 3}}, Fraction(1, 3), []]
    run = ScriptedRun(tmp_path, "loss", kind=kind)
    for panel in PANELS.keys() - {"trial", "curve", "log", "episodes", "front"}:
        assert encode(ask(run, panel, metric="loss"))
    for number, value in enumerate(odd * 2):
        config = {"mixed": value, 7: number, **({"rare": value} if number == 3 else {})}
        run.trial(config, {"loss": value, "samples": value}, {"loss": number, "odd": value})
    run.close()
    followed = FollowedRun(run.view.storage)
    for panel in PANELS.keys() - {"front"}:
        for trial in run.state.jobs if panel == "trial" else ["abc_00000"]:
            assert encode(PANELS[panel](followed, {"metric": "loss", "trial": trial})), panel
    assert ask(run, "curve", trial="abc_00000", metric="loss")["y"] == [None, 0]


def test_a_metric_that_begins_as_text_is_still_plotted(tmp_path):
    run = ScriptedRun(tmp_path)
    run.trial({}, {"loss": 1, "val": "n/a"}, {"loss": 1, "val": 0.5, "": 1})
    run.close()
    assert ask(run, "head")["metrics"] == ["loss", "val"]


def test_a_report_holds_no_output_that_it_was_told_to_leave_out_or_that_lies_elsewhere(tmp_path):
    run = ScriptedRun(tmp_path / "run")
    job = run.start(run.submit())
    run.fail(job, describe_death(Exit(3), "The trial", 0, True, "last-words"))
    run.close()
    (tmp_path / "private").write_text("private-words")
    (tmp_path / "run/_trialhead/logs").mkdir()
    (tmp_path / "run" / log_path(job.id, 0)).symlink_to(tmp_path / "private")
    whole, without = (report_html(FollowedRun(run.view.storage), logs) for logs in (True, False))
    assert "last-words" in whole and "private-words" not in whole
    assert "last-words" not in without and "exited with status 3" in without


ODD_TEXTS = [
    "2",
    "True",
    "a b",
    "it's",
    '"',
    "$(touch x)",
    "`x`; x",
    "\\",
    "two\nlines",
    "\x1b[2J\u202e",
    "é😀",
    "",
    "-x",
]


def test_values_that_differ_have_cells_that_differ():
    values = [
        1,
        1.0,
        True,
        "1",
        "1.0",
        None,
        "None",
        0.99995,
        2**53 + 1,
        2**53 + 2,
        [1],
        (1,),
        "[1]",
        *ODD_TEXTS,
    ]
    assert len({str(cell(value)) for value in values}) == len(values)
    assert [json.loads(cell(text)) for text in ODD_TEXTS] == ODD_TEXTS


def test_a_copied_config_and_command_give_back_the_same_values(tmp_path):
    config = {f"k{number}": text for number, text in enumerate(ODD_TEXTS)}
    config |= {"-n": 1e-7, "model": {"sizes": [1, 2.0], "on": True, "off": None}, "big": 2**70}
    run = ScriptedRun(tmp_path / "my run's")
    job = run.start(run.submit(config))
    trial = ask(run, "trial", trial=job.id)
    run.close()

    def words_of(line):
        script = f"trialhead() {{ printf '%s\\0' \"$@\"; }}; {line}"
        return subprocess.check_output(["bash", "-c", script], cwd=tmp_path).decode().split("\0")[:-1]

    assert repr(eval(trial["python"])) == repr(json.loads(trial["json"])) == repr(config)
    assert words_of(trial["commands"]["stop"]) == ["stop", str(tmp_path / "my run's"), job.id]
    _, _, options_end, *pairs = words_of(trial["commands"]["add"])
    assert (options_end, repr(_parsed(pairs))) == ("--", repr(config))
    assert ask(run, "trial", trial=job.id)["commands"] == {"rerun": None}


@pytest.mark.parametrize("seed", range(5))
def test_only_values_that_would_flatten_the_rest_are_left_off_a_chart(seed):
    rng = random.Random(seed)
    ordinary = [rng.lognormvariate(0, 1) * rng.choice([1, 1, -1]) * 10**seed for _ in range(40)]
    assert readable_range(ordinary) is None
    for diverged in (1, 10, 35):
        low, high = readable_range(ordinary + [rng.choice([6e19, -1e12]) for _ in range(diverged)])
        assert {low, high} <= set(ordinary) and sum(low <= it <= high for it in ordinary) >= 39


def test_paging_back_through_a_log_gives_every_line_once(tmp_path):
    run, lines = ScriptedRun(tmp_path), [f"line {number}" + "." * (number % 300) for number in range(3000)]
    job = run.trial({})
    run.close()
    whole = "".join(f"{line}\n" for line in lines).encode()
    run.view.storage.write(log_path(job.id, 0) + EARLIER_PART, whole[:300_001])
    run.view.storage.write(log_path(job.id, 0), whole[300_001:])
    read, before = [], len(whole)
    while before:
        page = ask(run, "log", trial=job.id, before=before)
        read, before = page["lines"] + read, page["offsets"][0]
    assert read == lines


def test_a_large_run_opens_from_its_snapshot_and_still_has_every_metric(tmp_path, monkeypatch):
    run = ScriptedRun(tmp_path, "loss")
    for number in range(12):
        run.trial({"x": number}, *({"loss": step + number} for step in range(500)))
    run.trial({"x": 12}, {"rare": 3}, {"loss": 0.5})
    run.view.page_out()
    run.close()
    decoded, decode = [], codec.decode
    monkeypatch.setattr(codec, "decode", lambda record: decoded.append(record) or decode(record))

    followed = FollowedRun(run.view.storage)
    assert not decoded and PANELS["head"](followed, {})["best"]["value"] == 0.5
    followed.catch_up()
    assert PANELS["head"](followed, {})["metrics"] == ["loss", "rare"]
    assert PANELS["trials"](followed, {})["rows"][-1]["metrics"] == {"loss": 0.5, "rare": 3}


def test_a_swept_commands_line_gives_its_result_again(tmp_path, command):
    script = tmp_path / "my train.py"
    script.write_text("import sys; print('loss =', sys.argv[1])")
    options = ["--metric", "loss", "--mode", "min", "--param", "lr=uniform(0, 1)", "--storage", tmp_path]
    assert command("sweep", *options, "--name", "run", "--", sys.executable, script, "{lr}")[0] == 0
    followed = FollowedRun(open_storage(tmp_path / "run"))
    best = PANELS["head"](followed, {})["best"]
    line = PANELS["trial"](followed, {"trial": best["id"]})["commands"]["rerun"]
    assert subprocess.check_output(["bash", "-c", line], text=True) == f"loss = {best['value']}\n"

"""What the views show of stored runs, under real mouse, keyboard and touch input."""

import csv
import json
import math
import random
import re
from itertools import combinations

import pytest
from playwright.sync_api import expect

from tests.dashboard import stored
from tests.dashboard.browsing import (
    column,
    copied,
    drag_along,
    figure,
    range_of,
    settle,
    show,
    traces,
    visit,
    zoom_in,
)
from tests.support.polling import wait_until
from tests.support.scripted_run import ScriptedRun, failure_of
from tests.support.sweeps import report_saved
from trialhead import runs, tune
from trialhead._model import events as ev
from trialhead._model.resources import Node

CONFIGS = {f"abc_{number:05}": config for number, config in enumerate(stored.configs())}
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    stored.write_all(folder := tmp_path_factory.mktemp("runs"))
    return folder


@pytest.fixture(scope="module")
def url(root, serve):
    return serve(root).url


def those(holds):
    return [trial for trial, config in CONFIGS.items() if holds(config)]


def exported(page):
    with page.expect_download() as download:
        page.get_by_label("Download as CSV").last.click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_numbers_and_filters(page, url):
    show(page, url)
    shown = page.evaluate(
        """async (sets) => {
          const { exact, short, sortedNumbers } = await import("th/format.js");
          return sets.map((all) => all.map((it) => [exact(it), short(it, sortedNumbers(all))]));
        }""",
        sets := [
            [0.99995, 1, 0.999951234, 1234567, 1234567.891, 1e-7, 1.23456789e-7, -0.000123456789],
            [0.3, 0.1 + 0.2, *(0.123456 + it * 1.1e-9 for it in range(20))],
            [config["lr"] for config in CONFIGS.values()],
        ],
    )
    for numbers, texts in zip(sets, shown, strict=True):
        assert [float(exact) for exact, _ in texts] == numbers
        assert len({float(short) for _, short in texts}) == len(numbers)
        assert [float(short) for _, short in texts] == pytest.approx(numbers, rel=1e-3)
    assert [short for _, short in shown[0][:4]] == ["0.99995", "1", "0.999951", "1234567"]

    cells = [1, 12, "1.0", '"1"', '"adam"', '"a b, c"', "True", "[1, 2]", 0.0025251234, 0.99995, None, "nan"]
    cells += ["-inf", str(-(2**63)), str(-(2**63) - 1)]
    wanted = {
        "x=1": [0, 2],
        'x="1"': [3],
        "x = adam": [4],
        "x='adam'.": [4],
        'x="a b, c"|12': [1, 5],
        "x=true": [6],
        "x=[1,2]": [7],
        "(x=0.002525, ...)": [8],
        "x>0.5 and x<=1": [0, 2, 9],
        "config/x!=1 x>=1": [1],
        "trials t1, t4 and 7 more": [1, 4],
        "Trial t3 (x='1') failed": [3],
        "Trial t3 (x='1') failed before its first report:": [3],
        "Trial t3 (x='1') failed after 2 reports.": [3],
        "They all have x='1'|'adam'. Of the 9 that finished, none does.": [3, 4],
        "2 of 12 trials failed: KeyError: 'x=3 and more'": [3],
        "They all have x >= 12. Of the 9 that finished, none does.": [1],
        "x<0": [12, 13, 14],
        f"x={-(2**63) - 1}": [14],
        "x>0,x<=0.5": [8],
        "not failed x='1'|12": [1],
        "not x<0.5 x<1": [9],
        "failed or finished x='1'|12": [1, 3],
        "x<0 or x>1": ([], "write x=1|2"),
        "x>1,000": (list(range(15)), "needs a number"),
        "x=1,12": ([], "Nothing has x=1,12"),
        "x>": (list(range(15)), "needs a value"),
        "y=1": ([], "No single column is called y. There are x."),
        "x=5": ([], "The values are 1, 12"),
    }
    found = page.evaluate(
        """async ([cells, texts]) => {
          const { select } = await import("th/filter.js");
          const rows = cells.map((x, at) => ({ x, at, id: `t${at}`, state: "finished", why: "" }));
          Object.assign(rows[3], { state: "failed", why: "KeyError: 'x=3 and more'" });
          const columns = [{ key: "config/x", title: "x", group: "config", value: (row) => row.x }];
          const model = { columns, states: ["finished", "failed"], wordsOf: (row) => row.id };
          const found = texts.map((it) => select(it, rows, model));
          return found.map((it) => [it.rows.map(({ at }) => at), it.hints]);
        }""",
        [cells, list(wanted)],
    )
    for (text, expected), (places, hints) in zip(wanted.items(), found, strict=True):
        expected, hint = expected if isinstance(expected, tuple) else (expected, None)
        assert places == expected and (hint in hints[0] if hint else not hints), text

    texts = ["=1+1", "@x", " -2", "007", "true", 'a"b,\nc']
    written = page.evaluate(
        """async (texts) => (await import("th/csv.js")).csvOf(
          [{ title: "=t", value: (it) => it }, { title: "c", group: "metrics", value: JSON.stringify }],
          texts)""",
        [*texts, -1.5],
    )
    safe = [*(f"'{text}" for text in texts[:-1]), texts[-1], "-1.5"]
    assert list(csv.reader(written.splitlines(keepends=True))) == [["'=t", "c"], *([it, it] for it in safe)]


def test_the_table_is_filtered_sorted_exported_and_reached_by_keyboard(page, url):
    show(page, f"{url}#run=mon")
    blamed = page.get_by_text("They all have").inner_text()
    visit(page, "trials")
    box = page.get_by_label("Filter trials")
    for text, holds in (
        ("layers=1", lambda it: it["layers"] == 1),
        ("lr>0.001 act=gelu", lambda it: it["lr"] > 0.001 and it["model"]["act"] == "gelu"),
        ("failed", stored.fails),
        (blamed, stored.fails),
    ):
        box.fill(text)
        assert sorted(row["Trial"] for row in exported(page)) == those(holds), text
    box.fill("")
    box.press_sequentially("lr>5")
    expect(page.locator(".hint")).to_contain_text("Nothing has lr>5. The values are")
    box.fill("")
    expect(column(page, "val").first).to_have_text("6.5")
    assert {row["Trial"]: float(row["config/lr"]) for row in exported(page)} == {
        trial: config["lr"] for trial, config in CONFIGS.items()
    }

    page.set_viewport_size({"width": 1440, "height": 500})
    page.click(".head button[title=Trial]")
    page.evaluate("seen = []; addEventListener('focusin', ({ target }) => seen.push(target.textContent))")
    for _ in range(page.locator(".head button").count() - 1 + 2 * len(CONFIGS)):
        page.keyboard.press("Tab")
    assert [it for it in page.evaluate("seen") if it in CONFIGS] == list(CONFIGS)
    for key in ("Home", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".drawer")).to_be_focused()
    settle(page)
    page.keyboard.press("Tab")
    expect(page.locator(".drawer :focus")).to_have_text("Compare")
    page.keyboard.press("Escape")
    expect(page.locator(".drawer")).to_have_count(0)
    expect(page.locator(".grid :focus")).to_have_text("abc_00001")


def test_a_link_is_the_whole_view(page, url):
    def state():
        settle(page)
        return [
            page.get_by_label("Filter trials").input_value(),
            page.locator("[aria-sort]").text_content(),
            page.locator(".grid").evaluate("grid => grid.scrollTop"),
            page.locator(".grid .row:has(:checked) a").all_inner_texts(),
        ]

    show(page, f"{url}#run=mon&view=curves")
    page.get_by_text("Log scale").click()
    zoom_in(page)
    zoomed = pytest.approx(range_of(page, "x"))
    visit(page, "trials")
    page.get_by_label("Filter trials").fill("finished")
    page.click(".head button[title=lr]")
    page.locator(".grid").hover()
    page.mouse.wheel(0, 400)
    wait_until(lambda: state()[2] == 400)
    page.locator(".grid input").nth(15).check()
    before = state()
    assert before[:3] == ["finished", "lr", 400] and len(before[3]) == 1

    for step in (page.get_by_label("Switch between light and dark").click, page.reload):
        step()
        assert state() == before
        expect(page.locator(".grid :checked")).to_be_focused()
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    visit(page, "curves")
    assert range_of(page, "x") == zoomed and figure(page, "it.layout.yaxis.type") == "log"
    page.get_by_label("Switch between light and dark").click()
    assert range_of(page, "x") == zoomed
    page.go_back()
    page.locator(".grid").wait_for()
    assert state() == before


def test_the_result_can_be_taken_away(page, url, root):
    show(page, f"{url}#run=mon")
    best = runs.open(root / "mon").trials.sort_values("loss").iloc[0]
    config = CONFIGS[best["id"]] | stored.CONSTANTS
    values = page.locator(".card", has_text="Best config").locator("dd").all_inner_texts()
    assert len(values) == 30 and {"0.99995", "1234567", '"2"', "1.0"} < set(values)
    assert eval(copied(page, "the config as Python")) == config
    assert json.loads(copied(page, "the config as JSON")) == config | {"limit": "inf"}
    assert float(copied(page, "the best value")) == best["loss"] and float(copied(page, "lr")) == config["lr"]
    assert copied(page, '"Best checkpoint"') == str(root / "mon" / best["id"] / "checkpoint_000001")

    for chart in (0, 1):  # One trial's loss is 6e19.
        assert range_of(page, "y", chart)[1] < 4 and traces(page, chart)["off the chart"]
    page.get_by_text("Show all").first.click()
    assert range_of(page, "y")[1] > 6e19

    visit(page, "checkpoints")
    column(page, "Size").first.click()
    expect(page.locator(".chosen")).to_contain_text("Sizes match")
    assert copied(page, "the command that verifies it") == f"trialhead checkpoints {root / 'mon'} --verify"


def test_dragging_down_an_axis_filters_by_it_and_failed_trials_are_shown(page, url):
    show(page, f"{url}#run=mon&view=parameters")
    axes = page.locator(".axis h3").all_text_contents()
    assert axes == ["lr", "layers", "bs", "model/act", "model/width", "loss"]
    expect(page.locator("path[data-band=failed]")).to_have_count(len(those(stored.fails)))
    box, logs = page.get_by_label("Filter trials"), [math.log10(it["lr"]) for it in CONFIGS.values()]
    drag_along(page, "lr", 0.25, 0.5)
    low, high = map(float, re.fullmatch(r"lr>=(\S+) lr<=(\S+)", box.input_value()).groups())
    places = [(math.log10(it) - min(logs)) / (max(logs) - min(logs)) for it in (low, high)]
    assert places == pytest.approx([0.5, 0.75], abs=0.01)
    expect(page.locator(".bound")).to_have_text([f"≥ {low}", f"≤ {high}"])
    drag_along(page, "model/act", -0.02, 0.3)
    kept = those(lambda it: low <= it["lr"] <= high and it["model"]["act"] == "relu")
    expect(page.locator(".lines path:not([data-band=out])")).to_have_count(len(kept))
    page.get_by_text(f"List {len(kept)} trials").click()
    assert sorted(column(page, "Trial").all_text_contents()) == kept

    show(page, f"{url}#run={stored.LONG}1&view=parameters")
    expect(page.locator("path[data-band=failed]")).to_have_count(4)
    ticks = page.locator("[data-axis=data] .tick").all_text_contents()
    assert [tick[-1] for tick in ticks] == ["0", "1"]
    visit(page, "trials")
    ends = column(page, "Trial").locator(".name > :last-child")
    assert [it[-1] for it in ends.all_text_contents()] == list("0123")
    expect(ends.first).to_be_in_viewport(ratio=0.9)
    page.get_by_label("Filter trials").fill("mixup-seed-2")
    expect(column(page, "lr")).to_have_text(["0.01"])


def test_runs_and_trials_are_compared(page, url, root):
    show(page, url)
    page.click(".head button[title=Best]")
    assert column(page, "Run").all_text_contents()[:2] == ["mon", "tue"]
    for name in ("mon", "tue"):
        page.get_by_label(f"Compare {name}").check()
    page.click(".grid a:has-text('mon')")
    visit(page, "trials")
    page.get_by_label("Compare abc_00016").check()
    page.get_by_text("Compare 3").click()
    page.locator("table.sides").first.wait_for()
    settle(page)

    compared = runs.compare(root / "mon", root / "tue")
    curves = runs.open(root / "mon").curves
    assert list(traces(page)) == ["mon", "tue", "mon: abc_00016"]
    assert traces(page)["mon: abc_00016"] == pytest.approx(list(curves[curves["id"] == "abc_00016"]["loss"]))
    for name, steps in compared.progress.groupby("name"):
        assert traces(page, 1)[name][:-1] == pytest.approx(list(steps["best"]))
    configs = page.locator(".card", has_text="of 30 keys")
    expect(configs.locator("tr:has(:text-is('beta2')) mark")).to_have_text(["0.999"])
    page.get_by_text("Only differences").click()
    keys = [row["Key"] for row in exported(page)]
    assert {"lr", "beta2", "loss"} <= set(keys) and "seed" not in keys

    show(page, f"{url}#run=tue")
    page.locator(".card", has_text="Sweeps of this name").locator("dd a").click()
    expect(page.locator(".top")).to_contain_text("Sweep 1 of 2")
    expect(page.locator(".tile").first).to_contain_text("9.")
    page.locator(".card", has_text="Sweeps of this name").get_by_text("Compare").click()
    expect(page.locator("tr:has(:text-is('beta2'))").last.locator("td")).to_have_text(["0.9999", "0.999"])

    page.goto(f"{url}#run=gone&view=logs")
    page.locator("main").get_by_text("All runs").click()
    expect(column(page, "Run")).to_have_count(4)


def test_a_trainer_is_shown_by_rank(page, url):
    show(page, f"{url}#run=gang")
    assert traces(page) == {"rank 0": [*range(1, 7)], "rank 1": [*range(-1, -7, -1)], "checkpoints": [6]}
    visit(page, "episodes")
    expect(page.locator(".reply")).to_have_text(["good 6", "bad 6"])
    page.get_by_label("Split").select_option("eval")
    page.get_by_label("Filter episodes").fill("reward<0.5 truncated")
    expect(column(page, "Completion")).to_have_text(["=eval 6 <b>1</b>"])
    column(page, "tokens").click()
    expect(page.locator(".saved .reply")).to_have_text("=eval 6 <b>1</b>")
    assert [(it["Completion"], it["reward"]) for it in exported(page)] == [("'=eval 6 <b>1</b>", "0.25")]
    page.get_by_label("Split").select_option("train")
    page.get_by_label("Step").press("Home")
    expect(page.locator(".reply")).to_have_text(["good 1", "bad 1"])

    visit(page, "memory")
    expect(page.locator("td .badge")).to_have_text(["finished"])
    drawn = figure(page, "it.traces.map((it) => [it.name, it.x])")
    lines = page.locator(".marks g > :nth-child(2)").evaluate_all(
        "all => all.map((it) => getComputedStyle(it).stroke)"
    )
    assert [name for name, _ in drawn] == ["rank 0", "rank 1"] * 2 and drawn[0][1][-1] < drawn[2][1][0]
    colours = page.locator(".meter span").evaluate_all(
        "all => all.map((it) => [it.title, getComputedStyle(it).backgroundColor])"
    )
    for (name, _), colour, (title, in_table) in zip(drawn, lines, colours * 2, strict=True):
        assert title.startswith(name) and in_table == colour
        expect(page.locator(".legend > span", has_text=name).locator("i")).to_have_css("color", in_table)

    visit(page, "logs")
    last = page.locator(".lines > :last-child")
    expect(last).to_be_in_viewport()
    expect(page.locator(".earlier summary")).to_have_text("1 earlier failure")
    last.dblclick(position={"x": 10, "y": 8})
    assert page.evaluate("String(getSelection())") == "rank"
    page.get_by_label("Rank").select_option("1")
    expect(last).to_contain_text("rank 1 line 5999")
    page.get_by_label("Search the log").fill("NEEDLE")
    expect(page.locator(".lines > *")).to_contain_text(["rank 1 line 5 needle"])
    last.click()
    expect(page.locator(".lines [aria-current] + *")).to_contain_text("rank 1 line 6 ")
    expect(page.locator(".lines [aria-current]")).to_be_in_viewport()


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_labels_keep_apart_and_a_swipe_scrolls(page, url):
    show(page, f"{url}#run=mon&view=logs")
    main, touch = page.locator("main"), page.context.new_cdp_session(page)
    for view in ("overview", "trials", "checkpoints", "parameters"):
        page.locator(f"nav [data-view={view}]").tap()
        page.wait_for_selector(f"nav [data-view={view}][aria-current]")
        settle(page)
        assert main.evaluate("it => it.scrollWidth") <= 390, view
    boxes = page.locator(".axis :is(h3, .tick)").evaluate_all(
        "all => all.map((it) => it.getBoundingClientRect())"
    )
    for a, b in combinations(boxes, 2):
        assert (
            a["right"] <= b["left"]
            or b["right"] <= a["left"]
            or a["bottom"] <= b["top"]
            or b["bottom"] <= a["top"]
        )
    for part in (".grip", ".plot"):
        page.locator(part).first.evaluate("it => it.scrollIntoView({ block: 'center' })")
        box, link, top = (
            page.locator(part).first.bounding_box(),
            page.url,
            main.evaluate("it => it.scrollTop"),
        )
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 20
        for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
            touch.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 20 * step}]}
            )
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        wait_until(lambda top=top: main.evaluate("it => it.scrollTop") > top + 40)
        assert page.url == link


def test_a_confirmation_a_front_and_a_parent_are_shown(page, serve, tmp_path):
    def trainable(config):
        saved = tune.get_checkpoint()
        for _ in range(2):
            report_saved(
                {"loss": config["x"] + random.random() / 10 - bool(saved), "ms": abs(config["x"] - 2)}
            )

    def fit(name, space, **settings):
        run_config = tune.RunConfig(name=name, storage_path=tmp_path, verbose=0)
        return tune.Tuner(
            trainable, param_space=space, tune_config=tune.TuneConfig(**settings), run_config=run_config
        ).fit()

    space, own = {"x": tune.grid_search([0, 1, 2, 3])}, {"metric": "loss", "mode": "min"}
    first = fit("first", space, **own, confirm=tune.Confirm(top=2, seeds=3))
    front = fit("front", space, metric=["loss", "ms"], mode=["min", "min"]).pareto()
    (child,) = fit("child", tune.continue_from(first.top(1)), **own)
    url = serve(tmp_path).url

    show(page, f"{url}#run=first")
    rows = page.locator(".card", has_text="95% interval").locator("tbody tr").all_inner_texts()
    for row, (_, leader) in zip(rows, first.confirmed.iterrows(), strict=True):
        _, mean, low, _, high, seeds, *_ = row.split()
        assert list(map(float, (mean, low, high, seeds))) == pytest.approx(
            list(leader[["mean", "low", "high", "n"]]), rel=1e-3
        )
    expect(page.locator(".tile").first).to_contain_text("mean of 3 fresh seeds (95% interval")
    assert len(traces(page, 1)["finished"]) == 4
    assert traces(page, 1)["confirmed mean"] == pytest.approx([first.confirmed["mean"][0]])

    show(page, f"{url}#run=front")
    assert sorted(traces(page)["Pareto front"]) == sorted(it.metrics["ms"] for it in front) == [0, 1, 2]
    page.get_by_text("With configs").click()
    expect(column(page, "x")).to_have_text(["0", "1", "2"])

    parent = first.get_best_result().metrics["trial_id"]
    show(page, f"{url}#run=child&view=trials&trial={child.metrics['trial_id']}")
    expect(column(page, "Parent")).to_have_text([parent])
    assert [it > 0 for it in traces(page)[None]] == [True, True, False, False]
    page.get_by_text(f"trial {parent} of first").click()
    expect(page.locator(".drawer")).to_contain_text(re.compile(f"^{parent}.*again, under the seed"))


def test_long_numbers_a_name_in_two_columns_and_a_log_scale_hide_nothing(tmp_path, serve, page):
    run = ScriptedRun(tmp_path, "loss")
    for number, kind in enumerate(("hinge", "log", "hinge", "log")):
        metrics = {"loss": -1.23456789e-9 - number * 1.1e-17, "acc": 1 - (number + 1) * 1e-9}
        run.trial({"loss": kind, "acc": number}, metrics | {"gain": 1 / 3})
    run.close()
    show(page, serve(tmp_path).url + "#view=trials")
    cells = page.locator(".grid .body .numeric")
    assert cells.evaluate_all("all => all.map((it) => it.scrollWidth - it.clientWidth)") == [0] * 4 * 7
    page.get_by_label("Filter trials").fill("loss=hinge acc>0.5")
    expect(page.locator(".hint")).to_have_text("acc is read as config/acc. There is also metrics/acc.")
    expect(column(page, "Trial")).to_have_text(["abc_00002"])

    page.get_by_label("Filter trials").fill("")
    visit(page, "parameters")
    drag_along(page, "config/loss", 0.02, 0.98)
    drag_along(page, "metrics/loss", 0.2, 0.5)
    expect(page.get_by_text("List 1 trial")).to_be_visible()

    visit(page, "curves")
    page.get_by_text("Log scale", exact=True).click()
    expect(page.locator(".card", has_text="0 or less").locator("h2")).to_have_text(["loss"])


def test_a_report_has_every_trial_that_it_names(tmp_path, page, command):
    run = ScriptedRun(tmp_path / "run", "loss", repeat=2)
    for index, loss in enumerate((0.25, 0.75)):
        run.trial({"x": 1, "__trial_index__": index}, {"loss": loss})
    for number in range(2, 300):
        job = run.start(run.submit({"x": number, "__trial_index__": 0}))
        run.report(job, {"loss": 0.125 if number == 37 else number})
        run.fail(job, failure_of(KeyError("rare") if number == 211 else ValueError("diverged")))
    run.close()
    assert command("report", tmp_path / "run", "-o", tmp_path / "report.html")[0] == 0
    show(page, (tmp_path / "report.html").as_uri())

    text = " ".join(page.locator(".tile", has_text="Best loss").inner_text().split())
    assert "0.5 mean of 2 repeats, best in trial abc_00000" in text
    assert "abc_00037 had 0.125, but failed" in text
    page.locator("summary", has_text="KeyError").click()
    for link in page.locator("main a.trial:visible").all():
        link.press("Enter")
        expect(page.locator(".drawer")).to_contain_text(
            re.compile(f"^{link.text_content()}.*Attempts", re.DOTALL)
        )
        page.keyboard.press("Escape")
        expect(page.locator(".drawer")).to_have_count(0)
    page.get_by_text("all 297 in the table").click()
    expect(page.locator(".note")).to_have_text("297 trials")
    page.goto(page.url + "&trial=abc_00297")
    expect(page.locator(".drawer dd").first).to_have_text("297")


def test_gpu_memory_and_utilisation_are_drawn_for_each_trial(tmp_path, serve, page):
    run = ScriptedRun(tmp_path)
    run.emit(ev.NodesChanged, (Node("n", "host", {"CPU": 2.0, "GPU": 2.0}),))
    full, untold = (run.start(run.submit({"batch": size})) for size in (64, 8))
    for memory, busy in ((20, 0.25), (70, 0.75)):
        run.emit(ev.GpuSampled, full.id, 5.0, memory=memory * 10**9, capacity=80 * 10**9, busy=busy)
    run.emit(ev.GpuSampled, untold.id, 5.0)
    run.fail(full, failure_of(RuntimeError("CUDA error: out of memory")))
    run.finish(untold)
    run.close()
    show(page, serve(tmp_path).url + "#view=gpus")

    assert [traces(page, chart)["failed"] for chart in (0, 1)] == [[20, 70], [25, 75]]
    first, second = page.locator("table.plain tbody tr").all_inner_texts()
    assert all(text in first for text in ("out of memory", "70 GB", "50%")) and "GB" not in second

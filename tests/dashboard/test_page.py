"""The dashboard and the report in Chromium."""

import random
import re
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.dashboard.browsing import (
    column,
    copied,
    drag_along,
    figure,
    range_of,
    show,
    traces,
    views_of,
    visit,
    zoom_in,
)
from tests.support.polling import wait_until
from tests.support.scripted_run import ScriptedRun, failure_of
from tests.support.sweeps import start_script
from trialhead._dashboard.answers import encode
from trialhead._history.logs import log_path
from trialhead._model import events as ev
from trialhead._model.resources import Node, ProcessMemory
from trialhead._model.specs import Reason

MARKUP = '</script><img src=x onerror="window.ran=1"><a href="//other.example"><b>&lt;%{x}</b></a>'
LIVE = """
    import pathlib
    from tests.support.polling import wait_until

    def trainable(config):
        if config["lr"] == 1:
            raise ValueError("bad shard")
        for step in (1, 2, 3):
            print("at step", step, flush=True)
            report_saved({"loss": config["lr"] / step})
            wait_until(pathlib.Path(sys.argv[1], f"go-{step}").exists, limit_s=280)

    trialhead.init(num_cpus=2)
    space = {"lr": tune.grid_search([1, 6, 12, 18])}
    stop = lambda _, result: (result["config"]["lr"], result["loss"]) == (12, 6)
    sweep(sys.argv[1], trainable, space, metric="loss", mode="min", stop=stop)
"""


def test_the_page_follows_a_live_sweep_without_a_reload(page, serve, tmp_path):
    with start_script(tmp_path, LIVE, tmp_path) as driver:
        try:
            wait_until(lambda: list(tmp_path.glob("run/*/checkpoint_*")))
            page.goto(serve(tmp_path).url)
            page.click(".grid a")
            expect(page.locator(".top .badge")).to_have_text("running")
            expect(page.locator(".view > :first-child")).to_contain_text("ValueError: bad shard")
            wait_until(lambda: traces(page).get("best") == [6] and traces(page).get("running") == [12])

            visit(page, "resources")
            expect(page.locator(".card", has_text="Longest wait")).to_contain_text("1 CPU (0 CPU free)")
            visit(page, "logs")
            page.click(".choices button:has-text('_00001')")
            expect(page.locator(".log")).to_have_text("at step 1")
            (tmp_path / "go-1").touch()
            expect(page.locator(".log")).to_contain_text("at step 2")

            page.get_by_text("Details").click()
            assert re.fullmatch(f"trialhead stop {tmp_path}/run \\w+_00001", copied(page, '"Stop it"'))
            assert copied(page, '"Add a trial like it"') == f"trialhead add {tmp_path}/run lr=6"

            visit(page, "trials")
            expect(column(page, "State")).to_have_text(["running", "stopped", "running", "failed"])
            page.get_by_label("Filter trials").press_sequentially("lr>0")
            for step in (2, 3):
                (tmp_path / f"go-{step}").touch()
            expect(page.locator(".top .badge")).to_have_text("finished")
            expect(column(page, "loss")).to_have_text(["2.0", "6.0", "6.0", ""])
            expect(page.get_by_label("Filter trials")).to_be_focused()
        finally:
            driver.kill()

    visit(page, "curves")
    assert traces(page)["best"] == [6, 3, 2] and traces(page)["stopped ends"] == [6]
    visit(page, "checkpoints")
    expect(column(page, "State")).to_have_text(["present"] * 8)
    visit(page, "timeline")
    assert {"start-up", "user code", "upload", "waiting"} < traces(page).keys()
    assert len(traces(page)["failures"]) == 1
    assert len([url for url in page.asked if url.endswith("/app.js")]) == 1


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """Markup wherever a user's text can go."""
    folder = tmp_path_factory.mktemp("hostile") / "run"
    run = ScriptedRun(folder, MARKUP)
    run.emit(ev.RunCreated, "tune", MARKUP, "0123", 0)
    run.start_driver()
    run.emit(ev.NodesChanged, (Node("n", MARKUP, {"CPU": 2.0, MARKUP: 1.0}),))
    for number in range(16):
        config = {MARKUP: number, "<b>k</b>": f"<i>{number % 2}</i>", "__proto__": number, "constructor": 1}
        job = run.start(run.submit(config, name=f"<b>{number}</b><img src=x>"))
        samples = [{"prompt": MARKUP, "completion": MARKUP, "reward": 1}]
        run.report(job, {MARKUP: number, "samples": samples, "reward": 1}, checkpoint=True)
        run.emit(ev.MemorySampled, job.id, 10**6, (ProcessMemory(1, "<b>process</b>", 10**6),))
        run.view.storage.write(log_path(job.id, 0), f"only-in-a-log {MARKUP}\x1b[2J\u202e\n".encode())
        run.finish(job) if number else run.fail(job, failure_of(ValueError(MARKUP)))
    run.close()
    return folder


@pytest.mark.parametrize("how", ["served", "report"])
def test_markup_in_a_run_stays_text(page, serve, command, hostile, tmp_path, how):
    if how == "report":
        assert command("report", hostile, "-o", tmp_path / "report.html")[0] == 0
    page.goto(serve(hostile).url if how == "served" else (tmp_path / "report.html").as_uri())
    views = views_of(page)
    assert len(views) == 11 and page.title() == f"{MARKUP} · trialhead"
    seen = {}
    for view in views:
        visit(page, view)
        seen[view] = page.locator("main").text_content()
        assert page.locator("main :is(img, script, svg a, [href*='other.example'])").count() == 0, view
    for view in (
        "overview",
        "curves",
        "trials",
        "parameters",
        "episodes",
        "resources",
        "checkpoints",
        "logs",
    ):
        assert MARKUP in seen[view], view
    assert f"only-in-a-log {MARKUP}\\u202e" in seen["logs"]

    visit(page, "parameters")
    assert {"<b>k</b>", "<i>0</i>"} <= set(page.locator(".axis > *").all_text_contents())
    assert "<i>1</i>" in page.locator(".x-tick").all_text_contents()
    visit(page, "overview")
    assert f"last {MARKUP}" in page.locator(".y-title").all_text_contents()
    page.locator(".plot").first.scroll_into_view_if_needed()
    x, y = figure(page, "it.traces.at(-1).points[0]")
    page.locator(".plot").first.hover(position={"x": x, "y": y})
    expect(page.locator(".tooltip")).to_contain_text(f"<b>1</b><img src=x>{MARKUP} 1")
    page.locator(".plot").first.click(position={"x": x, "y": y})
    page.wait_for_url("**trial=abc_00001*")
    page.goto(page.url.replace("abc_00001", "abc_00000"))
    expect(page.locator("pre.failure")).to_contain_text(f"ValueError: {MARKUP}")
    assert page.evaluate("window.ran") is None
    if how == "report":
        assert [url for url in page.asked if not url.startswith("data:")] == [page.url.partition("#")[0]]


def test_a_report_can_leave_logs_out(command, hostile, tmp_path):
    command("report", hostile, "-o", tmp_path / "with.html")
    command("report", hostile, "-o", tmp_path / "without.html", "--no-logs")
    assert "only-in-a-log" in (tmp_path / "with.html").read_text()
    assert "only-in-a-log" not in (tmp_path / "without.html").read_text()


def test_what_the_reader_holds_stays_while_a_run_and_its_server_move_on(page, tmp_path):
    run = ScriptedRun(tmp_path, "loss")
    run.emit(ev.NodesChanged, (Node("n", "host", {"CPU": 8.0, "licence": 1.0}),))
    bundles = [{"CPU": 1.0}, {"CPU": 1.0, "licence": 1.0}, {"CPU": 1.0}]
    job, holder, _ = (run.start(run.submit(bundle=bundle)) for bundle in bundles)
    run.submit(bundle=bundles[1])
    run.report(job, {"loss": 1}, checkpoint=True)

    def print_lines(count):
        run.view.storage.write(log_path(job.id, 0), b"".join(b"%099d\n" % it for it in range(count)))

    def sample_memory(*seconds):
        for second in seconds:
            run.now = lambda second=second: run.state.created.t + second
            run.emit(
                ev.MemorySampled, job.id, second * 10**7, (ProcessMemory(100, "python", second * 10**7),)
            )

    arguments = [sys.executable, "-m", "trialhead", "dashboard", tmp_path, "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            show(page, re.search(r"http://\S+", server.stdout.readline())[0] + "#view=resources")
            expect(page.locator("tbody tr").first.locator("td").nth(3)).to_have_text(f"{holder.id} (licence)")

            print_lines(3000)
            visit(page, "logs")
            page.locator(".log").hover()
            page.mouse.wheel(0, -300)
            page.get_by_text("Go to the newest").wait_for()
            line = page.locator(".lines > *", has_text=f"{2980:099}")
            place = line.bounding_box()
            print_lines(4000)
            run.finish(holder)
            expect(page.locator(".choices .badge", has_text="finished")).to_be_visible()
            assert line.bounding_box() == place
            page.get_by_text("Go to the newest").click()
            expect(page.locator(".lines > *", has_text=f"{3999:099}")).to_be_in_viewport()

            visit(page, "checkpoints")
            column(page, "Size").click()
            expect(page.locator(".chosen")).to_contain_text("The latest.")
            run.emit(ev.CheckpointDeleting, 0, Reason("num_to_keep", "num_to_keep=1"))
            run.emit(ev.CheckpointDeleted, 0)
            expect(page.locator(".chosen")).to_contain_text("trialhead deleted it")

            sample_memory(30, 60, 90)
            visit(page, "memory")
            zoom_in(page)
            seconds = range_of(page, "x")
            server.send_signal(signal.SIGSTOP)
            expect(page.locator(".banner")).to_contain_text("has not answered for")
            sample_memory(700)
            server.send_signal(signal.SIGCONT)
            expect(page.locator(".x-title").first).to_contain_text("(min)")
            expect(page.locator(".banner")).to_have_count(0)
            assert [60 * it for it in range_of(page, "x")] == pytest.approx(seconds)
            page.goto("about:blank")
        finally:
            server.kill()
            run.close()


def test_a_run_with_nothing_yet_has_every_view_and_a_lost_server_is_said(page, serve, tmp_path):
    run = ScriptedRun(tmp_path, "loss")
    client = serve(tmp_path)
    page.goto(client.url)
    for view in views_of(page):
        visit(page, view)
        assert not {"undefined", "NaN", "null"} & set(page.locator("main").inner_text().split()), view
    assert page.faults == []
    page.context.set_offline(True)
    expect(page.locator(".banner")).to_contain_text("does not answer")
    run.close()
    page.context.set_offline(False)
    expect(page.locator(".top .badge")).to_have_text("finished")
    expect(page.locator(".banner")).to_have_count(0)


def test_ten_thousand_trials_are_all_there_and_few_are_drawn(page, serve, tmp_path):
    run, rng = ScriptedRun(tmp_path, "loss"), random.Random(0)
    for number in range(10_000):
        lr = (number * 7919 % 10_000) / 10_000
        run.trial({"lr": lr, "noise": rng.random()}, {"loss": abs(lr - 0.3)})
    run.close()
    client = serve(tmp_path)
    page.goto(client.url + "#view=trials")

    expect(column(page, "lr").first).to_have_text("0.3")
    page.click(".head button[title=lr]")
    expect(column(page, "lr").first).to_have_text("0.0")
    page.locator(".grid").evaluate("grid => grid.scrollTop = grid.scrollHeight")
    expect(column(page, "lr").last).to_have_text("0.9999")
    assert page.locator(".grid .row").count() < 60
    page.get_by_role("searchbox").fill("abc_0999")
    expect(column(page, "Trial")).to_have_count(10)
    expect(column(page, "Trial").first).to_be_in_viewport()
    page.get_by_role("searchbox").clear()

    visit(page, "parameters")
    expect(page.locator(".importance > *")).to_have_text(
        ["lr", "", "100%", "noise", "", re.compile("^(0|<1)%")]
    )
    expect(page.locator(".note").first).to_contain_text("500 of 10,000 trials")
    drag_along(page, "lr", 0.25, 0.5)
    expect(page.locator(".tools a")).to_have_text(re.compile(r"List 2,[456]\d\d trials"))

    visit(page, "timeline")
    expect(page.locator(".note").first).to_contain_text("Short spans are merged")
    zoom_in(page)
    expect(page.locator(".note").first).to_have_text("Drag to zoom in.")
    page.locator(".plot").dblclick(position={"x": 300, "y": 2})
    expect(page.locator(".note").first).to_contain_text("Short spans are merged")
    for panel in ("overview", "curves", "parameters", "memory", "resources", "timeline"):
        assert len(encode(client.ask(panel, metric="loss"))) < 300_000, panel

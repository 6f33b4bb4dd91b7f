"""How quickly the dashboard shows a large sweep, in Chromium.

    python benchmarks/dashboard_speed.py [--trials 10000] [--run FOLDER]

Runs a real sweep under ASHA, unless FOLDER already holds one. Each time is from the click to the next frame
after the view is complete. The CPU time of the server and of the page's main thread depends far less on
what else the machine is doing. Needs Playwright, and `chromium` on PATH.
"""

import argparse
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from trialhead import tune
from trialhead.tune.schedulers import ASHAScheduler

# Parameters comes first, so that no other view has read anything for it.
VIEWS = ("parameters", "curves", "trials", "memory", "resources", "timeline", "checkpoints", "logs")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
TIMED = """async ([selector, text]) => {
  const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const [element, began] = [document.querySelector(selector), performance.now()];
  if (text == null) element.click();
  else Object.assign(element, { value: text }).dispatchEvent(new Event("input"));
  await frame();
  while (document.body.ariaBusy === "true") await frame();
  await frame();
  return (performance.now() - began) / 1000;
}"""


def objective(config):
    floor = (
        (math.log10(config["lr"]) + 2.5) ** 2 / 4 + (config["dropout"] - 0.2) ** 2 + 0.3 / config["layers"]
    )
    for step in range(1, 17):
        loss = floor + 2 / step**0.7 + random.gauss(0, 0.03)
        tune.report({"loss": loss, "accuracy": math.exp(-loss / 2)})


def make_run(folder, trials):
    space = {
        "lr": tune.loguniform(1e-5, 1),
        "dropout": tune.uniform(0, 0.8),
        "layers": tune.randint(1, 9),
        "decay": tune.loguniform(1e-6, 1e-2),
        "optimizer": tune.choice(["adam", "sgd", "lion"]),
    }
    scheduler = ASHAScheduler(max_t=16, grace_period=4, reduction_factor=2)
    tune.Tuner(
        objective,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=trials, scheduler=scheduler, seed=0
        ),
        run_config=tune.RunConfig(storage_path=folder.parent, name=folder.name, verbose=0),
    ).fit()


def measure(page, url):
    began = time.perf_counter()
    page.goto(url, wait_until="commit")
    page.wait_for_selector("body[aria-busy=false] .plot")
    yield "first load, with the journal and findings", time.perf_counter() - began
    for visit in ("first", "second"):
        for view in VIEWS:
            yield f"{view}, {visit} visit", page.evaluate(TIMED, [f"nav [data-view={view}]", None])
            if problems := page.locator(".banner", has_not_text="has not answered for").all_inner_texts():
                raise SystemExit(f"The {view} view failed: {problems}")
    page.evaluate(TIMED, ["nav [data-view=trials]", None])
    yield "sort by a parameter", page.evaluate(TIMED, [".head button[title=lr]", None])
    yield "filter", page.evaluate(TIMED, [".tools input", "optimizer=sgd"])
    yield "open a trial", page.evaluate(TIMED, [".grid a.trial", None])


def show(steps, page, server):
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def cpu():
        metrics = {it["name"]: it["value"] for it in tools.send("Performance.getMetrics")["metrics"]}
        return sum(server.cpu_times()[:2]), metrics["TaskDuration"]

    print(f"{'seconds':<44}{'wall':>8}{'server CPU':>12}{'page CPU':>10}")
    before = cpu()
    for what, seconds in steps:
        now = cpu()
        print(f"{what:<44}{seconds:8.2f}{now[0] - before[0]:12.2f}{now[1] - before[1]:10.2f}", flush=True)
        before = now


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--run", type=Path, help="Where the sweep is kept, for the next time.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.run or Path(scratch, "sweep")).absolute()
        if not folder.exists():
            make_run(folder, arguments.trials)
        command = [sys.executable, "-m", "trialhead", "dashboard", folder, "--port", "0"]
        with (
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
            sync_playwright() as tool,
        ):
            try:
                url = re.search(r"http://\S+", server.stdout.readline())[0]
                browser = tool.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                page.set_default_timeout(300_000)
                show(measure(page, url), page, psutil.Process(server.pid))
                print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()

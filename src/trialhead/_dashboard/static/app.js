// Shows the view that the link names, and keeps it up to date.

import { h, patch, redraw } from "th/dom.js";
import { restorePosition, savePosition } from "th/position.js";
import { get } from "th/route.js";
import { folderShell, missingRun, runShell } from "th/shell.js";
import { ask, asking, isWaiting, report, setLive } from "th/source.js";
import checkpoints from "th/views/checkpoints.js";
import compare from "th/views/compare.js";
import curves from "th/views/curves.js";
import episodes from "th/views/episodes.js";
import gpus from "th/views/gpus.js";
import logs from "th/views/logs.js";
import memory from "th/views/memory.js";
import overview from "th/views/overview.js";
import parameters from "th/views/parameters.js";
import resources from "th/views/resources.js";
import runs from "th/views/runs.js";
import timeline from "th/views/timeline.js";
import { trialDrawer } from "th/views/trial.js";
import trials from "th/views/trials.js";

// A view is `{name, title, applies?(page), describe(page)}`. A page is `{run, head, isSingle, ask}`.
const VIEWS = [
  overview,
  curves,
  trials,
  parameters,
  compare,
  episodes,
  memory,
  gpus,
  resources,
  timeline,
  checkpoints,
  logs,
];
const root = document.body.appendChild(document.createElement("div"));
const isSingle = "single" in document.body.dataset;
let [isDue, isRestoring, shownPlace] = [false, true, null];

function describe() {
  const run = report ? "" : (get("run") ?? (isSingle ? "" : null));
  if (run == null) {
    const listing = ask("runs");
    setLive(listing?.runs?.some(({ outcome }) => !outcome || outcome === "running"));
    const view = get("view") === compare.name ? compare : runs;
    return folderShell(listing, [runs, compare], view, view.describe({ listing, isSingle }));
  }
  const head = ask("head", { run });
  if (!head || head.absent) return missingRun(run, head?.absent, isSingle);
  setLive(head.outcome === "running");
  const page = { run, head, isSingle, ask: (panel, query, how) => ask(panel, { run, ...query }, how) };
  const views = VIEWS.filter(({ applies }) => applies?.(page) ?? true);
  const view = views.find(({ name }) => name === get("view")) ?? views[0];
  return runShell(page, views, view, view.describe(page), get("trial") && trialDrawer(page, get("trial")));
}

const draw = () => patch(root, h(".progress"), asking(describe));

function update() {
  isDue = false;
  const place = `${get("run")} ${get("view")}`;
  [isRestoring, shownPlace] = [isRestoring || place !== shownPlace, place];
  draw();
  const isBusy = isWaiting() || isDue;
  if (isRestoring && !isBusy) {
    isRestoring = false;
    restorePosition(location.hash, draw);
  }
  document.body.ariaBusy = String(isBusy);
}

addEventListener("redraw", () => {
  if (!isDue) queueMicrotask(update);
  isDue = true;
});
addEventListener("hashchange", ({ oldURL }) => {
  if (!isRestoring) savePosition(new URL(oldURL).hash);
  redraw();
});
addEventListener("pagehide", () => isRestoring || savePosition(location.hash));
addEventListener("resize", redraw);
redraw();

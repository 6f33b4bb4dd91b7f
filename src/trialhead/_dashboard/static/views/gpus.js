// GPU memory and utilisation, by trial.

import { byteAxis, chartOf } from "th/chart.js";
import { h } from "th/dom.js";
import { bytes, exact, percent, someOf } from "th/format.js";
import { stateOf, trialsOverTime } from "th/views/memory.js";
import { card, empty, meter, plainTable, trialLink } from "th/widgets.js";

const NOTHING = "No GPU has been sampled yet. Trials that last under a second end between samples.";
const CHART_PX = 260;
const SHARES = {
  scale: 0.01,
  axis: { ticksuffix: "%", range: [0, 105] },
  scaled: (all) => all.map((it) => it && 100 * it),
};
const known = (format) => (value) => (value == null ? "–" : format(value));

const memoryPlot = ({ trials }) => trialsOverTime(trials, "memory", byteAxis(trials[0].peak), known(bytes));
const busyPlot = ({ trials }) => trialsOverTime(trials, "busy", SHARES, known(percent));

function useTable(trials) {
  const rows = trials.map((trial) => [
    trialLink(trial),
    stateOf(trial),
    exact(trial.request),
    known(bytes)(trial.peak),
    trial.capacity ? meter([[trial.peak, "accent", `of ${bytes(trial.capacity)}`]], trial.capacity) : "–",
    known(percent)(trial.busy),
    percent(trial.loading),
  ]);
  return plainTable(
    ["Trial", "State", ">GPUs", ">Peak memory", "Of one GPU", ">Utilisation", ">Waiting for data"],
    rows,
  );
}

export default {
  name: "gpus",
  title: "GPUs",
  applies: ({ head }) => head.has_gpus,
  describe(page) {
    const answer = page.ask("gpus");
    if (!answer?.trials?.length) return answer && h(".view", card("GPUs", {}, empty(NOTHING)));
    return h(
      ".view",
      h(
        ".columns",
        card(
          "Memory",
          { note: "On the trial's fullest GPU" },
          chartOf("gpu-memory", CHART_PX, memoryPlot, answer),
        ),
        card(
          "Utilisation",
          { note: "Of its GPUs, by all who share them" },
          chartOf("gpu-use", CHART_PX, busyPlot, answer),
        ),
      ),
      card(
        "By trial",
        { note: someOf(answer.trials.length, answer.total, "trial") },
        useTable(answer.trials),
      ),
    );
  },
};

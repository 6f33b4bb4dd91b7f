// Memory by trial and by process. A gap in a line is time between two attempts.

import { byteAxis, chartOf, dashedRule, joined, timeAxis, tip } from "th/chart.js";
import { h } from "th/dom.js";
import { bytes, count, countOf, largest, percent } from "th/format.js";
import { aside, badge, card, empty, meter, plainTable, swatch, trialLink } from "th/widgets.js";

const CHART_PX = 260;
const LIMIT_SHOWN_ABOVE = 0.25;
const MIN_FOR_AREA = 3;
const NOTHING = "Memory has not been sampled yet. Very short trials end between samples.";
const lastOf = (attempts) => largest(attempts.map(({ t }) => t.at(-1)));
const kindOf = ({ ran_out, state }) => (ran_out ? "failed" : state === "running" ? "running" : "finished");

/** A line for each attempt of each trial. `y` is an axis as `byteAxis` gives it. */
export function trialsOverTime(trials, series, y, format) {
  const names = { finished: "trial", running: "running", failed: "failed for lack of memory" };
  const time = timeAxis(lastOf(trials.flatMap(({ attempts }) => attempts)));
  const kinds = Object.keys(names).filter((kind) => trials.some((trial) => kindOf(trial) === kind));
  const linesOf = ({ id, label, attempts }) =>
    attempts.map(({ t, [series]: values }) => ({
      id,
      x: time.scaled(t),
      y: y.scaled(values),
      describe: (place) => tip(label, format(values[place])),
    }));
  const data = kinds.map((kind) =>
    joined(trials.filter((trial) => kindOf(trial) === kind).flatMap(linesOf), {
      name: kind,
      mode: "lines+markers",
      line: { color: kind, width: 1.5 },
      marker: { size: 4 },
      opacity: 0.85,
    }),
  );
  const legend = kinds.map((kind) => [names[kind], kind]);
  return { data, legend, layout: { xaxis: time.axis, yaxis: y.axis }, scales: { x: time.scale, y: y.scale } };
}

/** How the trial stands now, and whether it ever ran out of memory. */
export function stateOf({ state, ran_out, times_out }) {
  if (ran_out) return badge("failed", "out of memory");
  return [
    badge(state),
    times_out > 0 &&
      aside(` ran out of memory ${times_out === 1 ? "once" : countOf(times_out, "time")} before`),
  ];
}

function trialsPlot({ trials, limit }) {
  if (!trials.some(({ attempts }) => attempts.length)) return { absent: NOTHING };
  const y = byteAxis(trials[0].peak);
  const plot = trialsOverTime(trials, "size", y, bytes);
  if (limit && trials[0].peak > LIMIT_SHOWN_ABOVE * limit) {
    plot.layout.shapes = [dashedRule(limit / y.scale)];
    plot.legend.push(["the node's limit", "muted", "dashed"]);
  }
  return plot;
}

/** One job's memory over time, stacked by process. */
export function processPlot({ processes, attempts }) {
  if (!attempts.length) return { absent: NOTHING };
  const [time, y] = [timeAxis(lastOf(attempts)), byteAxis(largest(attempts.flatMap(({ size }) => size)))];
  const isUsed = (place) => attempts.some(({ sizes }) => sizes[place].some(Boolean));
  const used = [...processes.entries()].filter(([place]) => isUsed(place));
  const data = attempts.flatMap(({ t, sizes }, attempt) =>
    used.map(([place, [name, color]]) => ({
      name,
      x: time.scaled(t),
      y: y.scaled(sizes[place]),
      stackgroup: `attempt ${attempt}`,
      mode: t.length < MIN_FOR_AREA ? "lines+markers" : "lines",
      line: { color, width: 1.5 },

      hovertext: sizes[place].map((size) => tip(name, bytes(size))),
    })),
  );
  const legend = used.map(([, process]) => [...process, "box"]);
  return { data, legend, layout: { xaxis: time.axis, yaxis: y.axis }, scales: { x: time.scale, y: y.scale } };
}

/** At its fullest sample, as `meter` takes them. */
function partsOf({ processes, attempts }) {
  const most = largest(attempts.flatMap(({ size }) => size));
  const fullest = attempts.find(({ size }) => size.includes(most));
  const sizes = fullest?.sizes.map((each) => each[fullest.size.indexOf(most)]) ?? [];
  return sizes.map((size, place) => [size, processes[place][1], `${processes[place][0]} ${bytes(size)}`]);
}

function peakTable({ trials, limit }) {
  if (!trials.length) return empty(NOTHING);
  const rows = trials.map((trial) => {
    const parts = partsOf(trial).filter(([size]) => size);
    const leading = parts.toSorted((a, b) => b[0] - a[0]).slice(0, 3);
    return [
      trialLink(trial),
      stateOf(trial),
      bytes(trial.peak),
      bytes(trial.request) || "–",
      limit ? percent(trial.peak / limit) : "–",
      meter(parts.length ? parts : [[trial.peak, "stopped", "not sampled by process"]], trials[0].peak),
      h(
        "span.links.aside",
        leading.map(([, colour, text]) => h("span.titled", swatch(colour, "box"), text)),
      ),
    ];
  });
  return plainTable(
    ["Trial", "State", ">Peak", ">Asked for", ">Of a node", "By process", "Largest processes"],
    rows,
  );
}

export default {
  name: "memory",
  title: "Memory",
  describe(page) {
    const [answer, isSweep] = [page.ask("memory"), page.head.kind === "tune"];
    if (!answer?.trials) return null;
    const { trials, measured, limit } = answer;
    const which =
      trials.length < measured
        ? `The ${count(trials.length)} largest of ${count(measured)} trials that were sampled`
        : "Each trial with its child processes";
    const whose = isSweep && trials[0] && ["Trial ", trialLink(trials[0]), ", which used the most"];
    return h(
      ".view",
      h(
        ".columns",
        isSweep && card("By trial", { note: which }, chartOf("memory", CHART_PX, trialsPlot, answer)),
        card(
          "By process",
          { note: whose },
          chartOf("processes", CHART_PX, processPlot, trials[0] ?? { absent: NOTHING }),
        ),
      ),
      card("Peaks", { note: limit && `The largest node has ${bytes(limit)}` }, peakTable(answer)),
    );
  },
};

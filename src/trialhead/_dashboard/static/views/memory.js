// Memory by trial and by process.

import { chart, joined, timeAxis, tip } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { byteUnit, bytes, count, percent } from "th/format.js";
import { color } from "th/theme.js";
import { processChart } from "th/views/process_chart.js";
import { badge, card, empty, legend, meter, plainTable, trialLink } from "th/widgets.js";

const CHART_PX = 260;
const LIMIT_SHOWN_ABOVE = 0.25;
const kindOf = ({ killed, state }) => (killed ? "failed" : state === "running" ? "running" : "finished");
const NAMES = { finished: "trial", running: "running", failed: "killed for memory" };

function overTime() {
  const [plot, key] = [chart(CHART_PX), region(".legend", legend)];
  const element = card("By trial", {}, plot, key);
  element.show = onChange((trials, limit) => {
    if (!trials.length) return plot.blank("Memory has not been sampled yet.");
    const [time, [unit, scale]] = [timeAxis(trials.flatMap(({ t }) => t)), byteUnit(trials[0].peak)];
    const kinds = Object.keys(NAMES).filter((kind) => trials.some((trial) => kindOf(trial) === kind));
    const line = ({ id, label, t, size }) => {
      return {
        id,
        x: time.scaled(t),
        y: size.map((it) => it / scale),
        describe: (place) => tip(label, bytes(size[place])),
      };
    };
    const traces = kinds.map((kind) => {
      const style = {
        mode: "lines+markers",
        line: { color: color(kind), width: 1.5 },
        marker: { size: 4 },
        opacity: 0.85,
      };
      return joined(trials.filter((trial) => kindOf(trial) === kind).map(line), style);
    });
    const isNear = limit && trials[0].peak > LIMIT_SHOWN_ABOVE * limit;
    const rule = { type: "line", xref: "paper", x0: 0, x1: 1, y0: limit / scale, y1: limit / scale };
    plot.draw(traces, {
      xaxis: { title: time.title },
      yaxis: { ticksuffix: ` ${unit}`, rangemode: "tozero" },
      shapes: isNear ? [{ ...rule, line: { color: color("muted"), width: 1, dash: "dash" } }] : [],
    });
    key.show([
      ...kinds.map((kind) => [NAMES[kind], kind]),
      ...(isNear ? [["the node's limit", "muted", "dashed"]] : []),
    ]);
  });
  return element;
}

function peakTable(trials, limit) {
  if (!trials.length) return empty("Memory has not been sampled yet. Very short trials end between samples.");
  const rows = trials.map((trial) => {
    const parts = trial.processes.map(([name, size], place) => [
      size,
      `series-${place}`,
      `${name}: ${bytes(size)}`,
    ]);
    const rest = trial.peak - parts.reduce((sum, [size]) => sum + size, 0);
    return [
      trialLink(trial),
      trial.killed ? badge("failed", "out of memory") : badge(trial.state),
      bytes(trial.peak),
      bytes(trial.request) || "–",
      limit ? percent(trial.peak / limit) : "–",
      meter([...parts, [rest, "stopped", `not attributed: ${bytes(rest)}`]], trials[0].peak),
      h(
        "span.aside",
        trial.processes
          .slice(0, 3)
          .map(([name, size]) => `${name} ${bytes(size)}`)
          .join(", "),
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
  create(page) {
    const [trials, processes, table] = [overTime(), processChart(CHART_PX), region("div", peakTable)];
    const [byProcess, peaks] = [card("By process", {}, processes), card("Peaks", {}, table)];
    return {
      element: h(".view", h(".columns", trials, byProcess), peaks),
      async update(head) {
        const answer = await page.ask("memory");
        const isSweep = head.kind === "tune";
        trials.hidden = !isSweep;
        const which = `${count(answer.trials.length)} largest of ${count(answer.measured)} trials that were sampled`;
        trials.say(
          answer.trials.length < answer.measured ? `The ${which}` : "Each trial with its child processes",
        );
        if (isSweep) trials.show(answer.trials, answer.limit);
        byProcess.say(
          isSweep && answer.processes ? `Trial ${answer.processes.label}, which used the most` : "",
        );
        processes.show(answer.processes);
        peaks.say(answer.limit ? `The largest node has ${bytes(answer.limit)}` : "");
        table.show(answer.trials, answer.limit);
      },
    };
  },
};

// What each slot and rank did, and when.

import { chartOf, timeAxis, tip, zoomOf } from "th/chart.js";
import { h, kept } from "th/dom.js";
import { capital, countOf, duration, percent, sum } from "th/format.js";
import { report } from "th/source.js";
import { card, empty, meter, plainTable } from "th/widgets.js";

const TINTS = {
  waiting: "phase-waiting",
  "start-up": "phase-start",
  "user code": "phase-code",
  barrier: "phase-barrier",
  upload: "phase-upload",
};
const NAMES = {
  "user code": "your code",
  barrier: "waiting for other ranks",
  upload: "checkpoint upload",
  waiting: "in the queue",
};
const HELD = ["start-up", "user code", "barrier", "upload"];
const nameOf = (phase) => NAMES[phase] ?? phase;

function splitTable(totals) {
  if (!totals.length) return empty("Nothing has started yet.");
  const whole = (seconds) => sum(HELD.map((phase) => seconds[phase]));
  const phases = HELD.filter((phase) => totals.some(([, seconds]) => seconds[phase]));
  const rows = totals.map(([name, seconds]) => [
    name,
    meter(
      phases.map((phase) => [seconds[phase], TINTS[phase], nameOf(phase)]),
      whole(seconds),
    ),
    ...phases.map((phase) => [
      duration(seconds[phase] ?? 0),
      h("span.share", percent((seconds[phase] ?? 0) / (whole(seconds) || 1))),
    ]),
  ]);
  return plainTable(["Lane", "", ...phases.map((phase) => `>${capital(nameOf(phase))}`)], rows);
}

function barsOf(phase, bars, time, exact) {
  const said = ([, start, length, , , label]) =>
    exact
      ? tip(label, `${nameOf(phase)}: ${duration(length)}`, `from ${duration(start)}`)
      : tip(nameOf(phase));
  const isOutlined = exact && phase === "user code" && bars.length < 400;
  return {
    name: phase,

    y: bars.map(([lane]) => lane),
    base: time.scaled(bars.map(([, start]) => start)),
    x: time.scaled(bars.map(([, , length]) => length)),
    width: 0.7,
    customdata: bars.map((bar) => bar[4]),
    hovertext: bars.map(said),
    marker: { color: TINTS[phase], line: { color: "card", width: isOutlined ? 0.6 : 0 } },
  };
}

function plotOf({ lanes, bars, failures, end, exact }) {
  if (!lanes.length) return { absent: "Nothing has started yet." };
  const [time, byPhase] = [timeAxis(end), Object.groupBy(bars, (bar) => bar[3])];
  const phases = Object.keys(TINTS).filter((phase) => byPhase[phase]);
  const marks = {
    name: "failures",
    mode: "markers",
    x: time.scaled(failures.map(([, at]) => at)),
    y: failures.map(([lane]) => lane),
    customdata: failures.map(([, , id]) => id),
    hovertext: failures.map(([, , , label, message]) => tip(label, message)),
    marker: { symbol: "triangle-down", size: 13, color: "failed", line: { color: "card", width: 1.5 } },
  };
  const labels = { tickvals: [...lanes.keys()], ticktext: lanes };
  const failed = failures.length ? [["failure", "failed", "triangle-down"]] : [];
  return {
    data: [...phases.map((phase) => barsOf(phase, byPhase[phase], time, exact)), marks],
    layout: {
      height: 70 + lanes.length * (lanes.length > 16 ? 18 : lanes.length > 8 ? 32 : 48),

      xaxis: time.axis,
      yaxis: { ...labels, range: [lanes.length - 0.5, -0.5], fixedrange: true, showgrid: false },
    },
    legend: [...phases.map((phase) => [nameOf(phase), TINTS[phase], "box"]), ...failed],
    scales: { x: time.scale },
  };
}

export default {
  name: "timeline",
  title: "Timeline",
  describe(page) {
    const [from, to] = (!report && zoomOf("timeline").x) || [];
    const answer = kept(`timeline of ${page.run}`, page.ask("timeline", { from, to }));
    if (!answer?.lanes) return null;
    const note = [
      !answer.exact &&
        `Short spans are merged${report ? ", and the timeline command writes every one" : " until you zoom in"}. `,
      answer.hidden_lanes > 0 &&
        `The timeline command's trace has ${countOf(answer.hidden_lanes, "more lane")}. `,
      h("span.for-mouse", "Drag to zoom in."),
    ];
    return h(
      ".view",
      card("Timeline", { note }, chartOf("timeline", 200, plotOf, answer)),
      card("Where the time went", { note: "While resources were held" }, splitTable(answer.totals)),
    );
  },
};

// What each slot and rank did, and when.

import { chart, plain, timeAxis, tip } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { countOf, duration, percent } from "th/format.js";
import { report } from "th/source.js";
import { color } from "th/theme.js";
import { card, empty, legend, meter, plainTable } from "th/widgets.js";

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
  const whole = (seconds) => HELD.reduce((sum, phase) => sum + (seconds[phase] ?? 0), 0);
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
  return plainTable(["Lane", "", ...phases.map((phase) => `>${nameOf(phase)}`)], rows);
}

export default {
  name: "timeline",
  title: "Timeline",
  create(page) {
    let [zoom, scale] = [{}, null];

    function plotly_relayout(change) {
      if (report || !Object.keys(change).some((key) => key.startsWith("xaxis"))) return;
      const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      zoom = from == null || to == null ? {} : { from: from * scale, to: to * scale };
      page.refresh();
    }

    const [plot, key, split] = [
      chart(200, { plotly_relayout }),
      region(".legend", legend),
      region("div", splitTable),
    ];
    const lanesCard = card("Timeline", {}, plot, key);

    const draw = onChange(({ lanes, bars, failures, end, exact }) => {
      if (!lanes.length) return plot.blank("Nothing has started yet.");
      const time = timeAxis([end]);
      scale = time.scale;
      const phases = Object.keys(TINTS).filter((phase) => bars.some((bar) => bar[3] === phase));
      const traces = phases.map((phase) => {
        const own = bars.filter((bar) => bar[3] === phase);
        return {
          type: "bar",
          name: phase,
          orientation: "h",
          y: own.map(([lane]) => lane),
          base: time.scaled(own.map(([, start]) => start)),
          x: time.scaled(own.map(([, , length]) => length)),
          width: 0.7,
          customdata: own.map((bar) => bar[4]),
          hovertext: own.map(([, start, length, , , label]) =>
            exact
              ? tip(label, `${nameOf(phase)}: ${duration(length)}`, `from ${duration(start)}`)
              : tip(nameOf(phase)),
          ),
          hoverinfo: "text",
          marker: {
            color: color(TINTS[phase]),
            line: {
              color: color("card"),
              width: exact && phase === "user code" && own.length < 400 ? 0.6 : 0,
            },
          },
        };
      });
      const marks = {
        name: "failures",
        mode: "markers",
        x: time.scaled(failures.map(([, at]) => at)),
        y: failures.map(([lane]) => lane),
        customdata: failures.map(([, , id]) => id),
        hovertext: failures.map(([, , , label, message]) => tip(label, message)),
        hoverinfo: "text",
        marker: {
          symbol: "triangle-down",
          size: 13,
          color: color("failed"),
          line: { color: color("card"), width: 1.5 },
        },
      };
      const labels = { tickvals: lanes.map((_, place) => place), ticktext: lanes.map(plain) };
      plot.draw([...traces, marks], {
        height: 70 + lanes.length * (lanes.length > 16 ? 18 : lanes.length > 8 ? 32 : 48),
        barmode: "overlay",
        xaxis: { title: time.title, ...(zoom.to != null && { range: time.scaled([zoom.from, zoom.to]) }) },
        yaxis: { ...labels, range: [lanes.length - 0.5, -0.5], fixedrange: true, showgrid: false },
      });
      const failed = failures.length ? [["failure", "failed", "triangle-down"]] : [];
      key.show([...phases.map((phase) => [nameOf(phase), TINTS[phase], "box"]), ...failed]);
    });

    return {
      element: h(
        ".view",
        lanesCard,
        card("Where the time went", { note: "While resources were held" }, split),
      ),
      async update() {
        const answer = await page.ask("timeline", zoom);
        const coarse = report
          ? "Short spans are merged. The timeline command writes every one."
          : "Short spans are merged. Drag to zoom in and see each one.";
        const hidden = answer.hidden_lanes
          ? ` ${countOf(answer.hidden_lanes, "more lane")} are in the timeline command's trace.`
          : "";
        lanesCard.say((answer.exact ? "Drag to zoom in, double-click to zoom out." : coarse) + hidden);
        draw(answer);
        split.show(answer.totals);
      },
    };
  },
};

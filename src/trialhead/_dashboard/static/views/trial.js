// The drawer with all about one trial.

import { chart, disposeCharts, joined, tip } from "th/chart.js";
import { fill, h, onChange, region } from "th/dom.js";
import { bytes, duration, number } from "th/format.js";
import { icon } from "th/icons.js";
import { go, linkTo } from "th/route.js";
import { orAbsent } from "th/source.js";
import { color } from "th/theme.js";
import { processChart } from "th/views/process_chart.js";
import { badge, empty, pairs, plainTable } from "th/widgets.js";

const section = (title, ...body) => h("section", h("h3", title), body);

function failuresOf({ attempts, ranks }) {
  return attempts.flatMap(({ number: attempt, failures }) =>
    failures.map(({ rank, text }) =>
      section(`Attempt ${attempt} failed${ranks > 1 ? ` on rank ${rank}` : ""}`, h("pre.failure", text)),
    ),
  );
}

function attemptsOf({ attempts, request, folder, linked_runs }) {
  const rows = attempts.map((it) => [
    it.number,
    duration(it.began_s),
    duration(it.seconds),
    it.reports,
    bytes(it.peak),
    it.hosts,
  ]);
  const facts = [["Asks for", request], ["Folder", folder], ...linked_runs.map((uri) => ["Inner run", uri])];
  return section(
    "Attempts",
    rows.length > 0 && plainTable(["#", ">Began at", ">Took", ">Reports", ">Memory", "Node"], rows),
    pairs(facts.filter(([, value]) => value)),
  );
}

function smallCurves() {
  const element = h(".small-charts");
  const lay = onChange((metrics) => {
    disposeCharts(element);
    fill(
      element,
      metrics.map((metric) => section(metric, chart(130))),
    );
  });
  element.show = onChange((curves) => {
    lay(curves.map(({ metric }) => metric));
    element.querySelectorAll(".chart").forEach((plot, place) => {
      const { metric, x, y } = curves[place];
      const describe = (at) => tip(number(y[at]), `${metric} at ${x[at]}`);
      const style = {
        mode: x.length < 30 ? "lines+markers" : "lines",
        line: { color: color("accent"), width: 2 },
        marker: { size: 4 },
      };
      plot.draw([joined([{ x, y, describe }], style)], {
        xaxis: { dtick: x.at(-1) < 6 ? 1 : undefined },
        yaxis: { nticks: 4 },
      });
    });
  });
  return element;
}

export default {
  create(page) {
    const id = page.route.trial;
    const close = h(
      "button.quiet",
      { onclick: () => go({ trial: null }), "aria-label": "Close" },
      icon("close"),
    );
    const logs = h("a.button", { href: linkTo({ view: "logs", of: id, trial: null }) }, icon("logs"), "Logs");
    const heading = region(".heading", (label, state) => [h("h2", label), state && badge(state)]);
    const top = region("div", (why, attempts, ranks) => [
      why && h("p.why", why),
      failuresOf({ attempts, ranks }),
    ]);
    const values = region("div", (config, metrics) => [
      section("Config", config.length ? pairs(config) : empty("Empty.")),
      metrics.length > 0 && section("Last result", pairs(metrics)),
    ]);
    const [curves, processes, attempts] = [smallCurves(), processChart(150), region("div", attemptsOf)];
    const memory = section("Memory by process", processes);
    memory.hidden = true;
    return {
      element: h(".sheet", h("header", heading, logs, close), top, curves, values, memory, attempts),
      async update() {
        const answer = await page.ask("trial", { trial: id }).catch(orAbsent);
        heading.show(answer.label ?? id, answer.state);
        const failed = (answer.attempts ?? []).filter(({ failures }) => failures.length);
        top.show(answer.absent ?? answer.why, failed, answer.ranks);
        if (answer.absent) return;
        curves.show(answer.curves);
        values.show(answer.config, answer.metrics);
        memory.hidden = answer.memory.t.length === 0;
        processes.show(answer.memory);
        attempts.show({ ...answer, curves: null, memory: null });
      },
    };
  },
};

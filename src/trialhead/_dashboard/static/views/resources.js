// What the nodes have, who holds it, and what waits for it.

import { byteAxis, chartOf, dashedRule, timeAxis } from "th/chart.js";
import { h } from "th/dom.js";
import { bytes, duration, largest, percent, short } from "th/format.js";
import { aside, card, empty, longName, meter, plainTable, trialLink, trialLinks } from "th/widgets.js";

const CHART_PX = 190;
const COUNTED = { scale: 1, axis: {}, scaled: (values) => values };
const amount = (name, value) => (name === "memory" ? bytes(value) : short(value));

function levelPlot({ t, level, capacities = [], name }, color) {
  const top = largest([1, ...level, ...capacities.map((it) => it[2])]);
  const [time, y] = [timeAxis(t.at(-1)), name === "memory" ? byteAxis(top) : COUNTED];
  const trace = {
    x: time.scaled(t),
    y: y.scaled(level),
    mode: "lines",
    fill: "tozeroy",

    line: { shape: "hv", color, width: 1.5 },
  };
  const shapes = capacities.map(([from, to, all]) =>
    dashedRule(all / y.scale, { x0: from / time.scale, x1: to / time.scale }),
  );
  const yaxis = { ...y.axis, range: [0, (1.1 * top) / y.scale], dtick: top < 5 ? 1 : undefined };
  return {
    data: [trace],
    layout: { xaxis: time.axis, yaxis, shapes },
    scales: { x: time.scale, y: y.scale },
  };
}

function waitingTable(waiting) {
  if (!waiting.length) return empty("Nothing waits.");
  const rows = waiting.map(({ asks, held, seconds, ...group }) => [
    trialLinks(group),
    asks,
    h("span.wraps", held ? group.for.replace(/; held by .*/, "") : group.for),
    held?.trials.length ? [trialLinks(held), aside(` (${held.resources.join(", ")})`)] : "",
    duration(seconds),
  ]);
  return plainTable(["Trials", "Each asks for", "Waits for", "Held by", ">Longest wait"], rows);
}

function holdersTable(holders) {
  if (!holders.length) return empty("Nothing is running.");
  return plainTable(
    ["Trial", "Holds", ">For"],
    holders.map((it) => [trialLink(it), it.holds, duration(it.seconds)]),
  );
}

function nodesTable(nodes) {
  const rows = nodes.flatMap(({ host, resources }) =>
    resources.map(([name, held, all], place) => [
      !place && longName(host),
      longName(name),
      meter([[held, "accent", name]], all),
      `${amount(name, held)} of ${amount(name, all)}`,
    ]),
  );
  return plainTable(["Node", "Resource", "Reserved now", ">"], rows);
}

export default {
  name: "resources",
  title: "Resources",
  describe(page) {
    const answer = page.ask("resources");
    if (!answer?.use) return null;
    const levels = answer.use.map((use) => {
      const note = use.share != null && `${percent(use.share)} of what there was, on average`;
      return card(
        `${use.name} reserved`,
        { note },
        chartOf(`use.${use.name}`, CHART_PX, levelPlot, use, "accent"),
      );
    });
    const queue = chartOf("queue", CHART_PX, levelPlot, answer.queue, "paused");
    return h(
      ".view",
      card("Waiting", {}, waitingTable(answer.waiting)),
      h(".columns.pairs-of", levels, card("Queue", { note: "How many waited or were paused" }, queue)),
      h(
        ".columns",
        card("Running", {}, holdersTable(answer.holders)),
        card("Nodes", {}, nodesTable(answer.nodes)),
      ),
    );
  },
};

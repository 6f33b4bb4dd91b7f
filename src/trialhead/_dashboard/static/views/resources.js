// What the nodes have, who holds it, and what waits for it.

import { chart, timeAxis } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { byteUnit, bytes, duration, number, percent } from "th/format.js";
import { color } from "th/theme.js";
import { card, empty, meter, plainTable, trialLink, trialLinks } from "th/widgets.js";

const amount = (name, value) => (name === "memory" ? bytes(value) : number(value));

function levelCard(tint) {
  const plot = chart(190);
  const element = card("", {}, plot);
  element.show = onChange(({ t, level, capacity, name }) => {
    const [time, [unit, scale]] = [timeAxis(t), name === "memory" ? byteUnit(capacity) : ["", 1]];
    const line = { shape: "hv", color: color(tint), width: 1.5 };
    const trace = {
      x: time.scaled(t),
      y: level.map((it) => it / scale),
      mode: "lines",
      fill: "tozeroy",
      line,
      hoverinfo: "x+y",
    };
    const top = level.reduce((most, it) => Math.max(most, it), capacity || 1) / scale;
    const rule = { type: "line", xref: "paper", x0: 0, x1: 1, y0: capacity / scale, y1: capacity / scale };
    plot.draw([{ ...trace, fillcolor: `${color(tint)}30` }], {
      xaxis: { title: time.title },
      yaxis: { range: [0, 1.1 * top], ticksuffix: unit && ` ${unit}`, dtick: top < 5 ? 1 : undefined },
      shapes: capacity ? [{ ...rule, line: { color: color("muted"), width: 1, dash: "dash" } }] : [],
    });
  });
  return element;
}

function waitingTable(waiting) {
  if (!waiting.length) return empty("Nothing waits.");
  const rows = waiting.map((group) => [
    trialLinks(group),
    group.asks,
    h("span.wraps", group.for),
    duration(group.seconds),
  ]);
  return plainTable(["Trials", "Each asks for", "Waits for", ">Longest wait"], rows);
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
      place ? "" : host,
      name,
      meter([[held, "accent", name]], all),
      `${amount(name, held)} of ${amount(name, all)}`,
    ]),
  );
  return plainTable(["Node", "Resource", "Reserved now", ">"], rows);
}

export default {
  name: "resources",
  title: "Resources",
  create(page) {
    const [waiting, holders, nodes] = [waitingTable, holdersTable, nodesTable].map((render) =>
      region("div", render),
    );
    const [levels, queue] = [new Map(), levelCard("paused")];
    const charts = h(".columns.pairs-of", queue);
    return {
      element: h(
        ".view",
        card("Waiting", {}, waiting),
        charts,
        h(".columns", card("Running", {}, holders), card("Nodes", {}, nodes)),
      ),
      async update() {
        const answer = await page.ask("resources");
        waiting.show(answer.waiting);
        holders.show(answer.holders);
        nodes.show(answer.nodes);
        for (const { name } of answer.use) {
          if (!levels.has(name)) levels.set(name, charts.insertBefore(levelCard("accent"), queue));
        }
        for (const use of answer.use) {
          const { name, mean, capacity } = use;
          levels
            .get(name)
            .say(
              capacity ? `${percent(mean / capacity)} of ${amount(name, capacity)} on average` : "",
              `${name} reserved`,
            );
          levels.get(name).show(use);
        }
        queue.say("How many waited or were paused", "Queue");
        queue.show(answer.queue);
      },
    };
  },
};

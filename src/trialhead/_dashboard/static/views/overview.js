// Findings first, then how the run is going.

import { chart, tip } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { count, countOf, duration, number } from "th/format.js";
import { color } from "th/theme.js";
import { curveCard } from "th/views/curve_card.js";
import { findingsList } from "th/views/findings.js";
import { STATES, card, legend, meter, pairs, tile, trialLink } from "th/widgets.js";

const CHART_PX = 280;

function bestTile({ best, failed_but_better: failed, objective }) {
  if (!best) return tile("Best", "–", objective ? "no result to rank" : "the run has no metric and mode");
  return tile(
    `Best ${objective.metric}`,
    number(best.value),
    best.repeats > 1 ? `mean of ${best.repeats} repeats, best in trial ` : "in trial ",
    trialLink(best),
    best.state === "failed" && ", which failed",
    failed && h("div", trialLink(failed), ` had ${number(failed.value)}, but failed`),
  );
}

function sweepTiles(head, { checkpoints, restarts }) {
  const { counts, planned, elapsed_s } = head;
  const present = STATES.filter((state) => counts[state]);
  const total = present.reduce((sum, state) => sum + counts[state], 0);
  const whole = Math.max(total, planned ?? 0);
  const trials = tile(
    "Trials",
    [
      count(total),
      whole > total && h("small", ` of ${count(whole)}`),
      meter(
        present.map((it) => [counts[it], it, it]),
        whole,
      ),
    ],
    h(".legend", legend(present.map((state) => [`${count(counts[state])} ${state}`, state, "dot"]))),
  );
  trials.classList.add("wide");
  return [
    bestTile(head),
    trials,
    tile(
      "Time",
      duration(elapsed_s),
      `${countOf(checkpoints, "checkpoint")}, ${countOf(restarts, "restart")}`,
    ),
  ];
}

function trainingTiles(
  { metrics, workers, reports, elapsed_s, first_trial },
  { latest, checkpoints, restarts },
) {
  const [name, value] = latest.find(([key]) => key === metrics[0]) ?? ["result", "–"];
  return [
    tile(`Latest ${name}`, number(value), `after ${countOf(reports, "report")}`),
    tile(
      "Workers",
      count(workers),
      first_trial && trialLink({ id: first_trial, label: countOf(restarts + 1, "attempt") }),
    ),
    tile("Checkpoints", count(checkpoints), "kept"),
    tile("Time", duration(elapsed_s), reports > 0 && `${duration(elapsed_s / reports)} for each report`),
  ];
}

function progressCard() {
  const [plot, key] = [chart(CHART_PX), region(".legend", legend)];
  const element = card("Search progress", {}, plot, key);
  element.show = onChange((progress, objective) => {
    if (!progress?.points.length)
      return plot.blank(
        objective ? "No trial has a result yet." : "Set metric and mode in TuneConfig to rank trials.",
      );
    const { points, records, last, total } = progress;
    const steps = [...records, [last, records.at(-1)[1]]];
    const states = STATES.filter((state) => points.some((point) => point.state === state));
    const dots = states.map((state) => {
      const members = points.filter((point) => point.state === state);
      return {
        mode: "markers",
        x: members.map(({ x }) => x),
        y: members.map(({ y }) => y),
        customdata: members.map(({ id }) => id),
        hovertext: members.map(({ label, y }) => tip(label, `${objective.metric} ${number(y)}`, state)),
        hoverinfo: "text",
        marker: { color: color(state), size: points.length > 200 ? 4 : 7, opacity: 0.8 },
      };
    });
    const line = { shape: "hv", color: color("best"), width: 2 };
    plot.draw(
      [
        { mode: "lines", x: steps.map(([x]) => x), y: steps.map(([, y]) => y), line, hoverinfo: "skip" },
        ...dots,
      ],
      {
        xaxis: { title: "trial number", dtick: last < 6 ? 1 : undefined },
        yaxis: { title: `last ${objective.metric}` },
      },
    );
    key.show([["best so far", "best"], ...states.map((state) => [state, state, "dot"])]);
    element.say(
      points.length < total ? `${count(points.length)} of ${count(total)} trials, and every record` : "",
    );
  });
  return element;
}

export default {
  name: "overview",
  title: "Overview",
  create(page) {
    const findings = findingsList();
    const tiles = region(".tiles", (head, answer) =>
      (head.kind === "tune" ? sweepTiles : trainingTiles)(head, answer),
    );
    const [first, second, progress] = [curveCard(page, CHART_PX), curveCard(page, CHART_PX), progressCard()];
    const facts = region(".columns.three", (isSweep, { config, latest, about }) => [
      config.length > 0 && card(isSweep ? "Best config" : "Config", {}, pairs(config)),
      latest.length > 0 && card(isSweep ? "Its last result" : "Latest result", {}, pairs(latest)),
      card("This run", {}, pairs(about)),
    ]);
    second.hidden = progress.hidden = true;
    findings.show({ findings: null, verdict: "Checking the run…" });
    return {
      element: h(".view", findings, tiles, h(".columns", first, second, progress), facts),
      async update(head) {
        const isSweep = head.kind === "tune";
        [progress.hidden, second.hidden] = [!isSweep, isSweep || head.metrics.length < 2];
        const answer = await page.ask("overview");
        const curves = [
          first.update(head, head.metrics[0]),
          second.hidden || second.update(head, head.metrics[1]),
        ];
        const found = page.ask("findings").then(findings.show); // Asked last, since it may take longest.
        tiles.show(head, answer);
        facts.show(isSweep, { ...answer, progress: null });
        if (isSweep) progress.show(answer.progress, head.objective);
        await Promise.all([...curves, found]);
      },
    };
  },
};

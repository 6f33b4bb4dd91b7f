// Which parameters matter, and which of their values do well.

import { chart } from "th/chart.js";
import { h, memo } from "th/dom.js";
import { count, countOf, percent, someOf } from "th/format.js";
import { get, linkTo } from "th/route.js";
import { filtered } from "th/table.js";
import { parallelCoordinates } from "th/views/parallel.js";
import { scaleOf } from "th/views/scales.js";
import { trialsModel } from "th/views/trials.js";
import { card, chosen, empty, hintsOf, legend, longName, meter, picker, searchBox } from "th/widgets.js";

const MAX_AXES = 10;

function importanceList({ importance: { trials, needs, explained, shares }, axes }) {
  if (!axes.length) return empty("No parameter varies.");
  if (explained == null) return empty(`This needs ${needs} ended trials with a result. There are ${trials}.`);
  const fit = `A random forest predicts ${percent(explained)} of the ranking of ${count(trials)} trials`;
  if (!shares) return empty(`${fit}, which is too little to say what matters.`);
  const ranked = axes.map(({ name }, place) => [name, shares[place]]).sort((a, b) => b[1] - a[1]);
  const rows = ranked
    .slice(0, MAX_AXES)
    .map(([name, share]) => [longName(name), meter([[share, "accent", name]], 1), h("b", percent(share))]);
  return [
    h(".importance", rows),
    h("p.note", `${fit}. Each share is what it loses when that parameter is shuffled.`),
  ];
}

/** The parameters that matter most, in their own order, and then the result. */
function scalesOf({ axes, result, importance }) {
  const share = (axis) => importance.shares?.[axes.indexOf(axis)] ?? 0;
  const leading = axes.toSorted((a, b) => share(b) - share(a)).slice(0, MAX_AXES);
  const none = result.bands.includes("no result") ? "no result" : "failed";
  const isShared = axes.some(({ name }) => name === result.name); // A drag must filter the right one.
  const named = (axis, group) =>
    isShared && axis.name === result.name ? { ...axis, name: `${group}/${axis.name}` } : axis;
  return [
    ...axes.filter((axis) => leading.includes(axis)).map((axis) => scaleOf(named(axis, "config"), "not set")),
    scaleOf(named({ ...result, name: result.name || "result" }, "metrics"), none),
  ];
}

function noteOf({ trials, total, varying, result, configs_changed }) {
  const [failed, [low, high]] = [result.bands.filter((band) => band === "failed").length, result.range];
  const far = result.values.filter((value) => value != null && (value < low || value > high)).length;
  const notes = [
    someOf(trials.length, total, "trial") +
      (trials.length < total ? ": the best, some that failed, and an even sample" : ""),
    failed > 0 && trials.length === total && `${count(failed)} failed`,
    varying > MAX_AXES && someOf(MAX_AXES, varying, "parameter"),
    far > 0 && `${countOf(far, "result")} beyond the axis`,
    configs_changed && "Configs changed during the run, and these are the last",
  ];
  return [
    `${notes.filter(Boolean).join(". ")}. `,
    h("span.for-mouse", "Drag along an axis to keep a range."),
  ];
}

export default {
  name: "parameters",
  title: "Parameters",
  applies: ({ head }) => head.kind === "tune",
  describe(page) {
    const { metrics } = page.head;
    const metric = chosen("metric", metrics);
    const answer = page.ask("parameters", { metric });
    const model = get("filter") && trialsModel(page);
    const found = model && filtered("filter", model);
    const tools = [
      found &&
        h(
          "a.button",
          { href: linkTo({ view: "trials", finding: null }) },
          `List ${countOf(found.rows.length, "trial")}`,
        ),
      searchBox("Filter trials", "filter"),
      picker("Metric", "metric", metrics),
    ];
    if (!answer?.trials?.length) {
      const none = answer && empty(answer.absent ?? "No trial has a result yet, and none has failed.");
      return h(".view", card("Parallel coordinates", { tools }, none));
    }
    const slices = answer.slices.map((slice) =>
      card(slice.name, { note: slice.note }, chart(`slice.${metric}.${slice.name}`, 200, slice)),
    );
    return h(
      ".view",
      card(
        "Parallel coordinates",
        { tools, note: noteOf(answer) },
        parallelCoordinates(
          memo("scales", scalesOf, answer),
          answer.trials,
          answer.result.bands,
          found?.rows,
        ),
        legend(answer.legend),
        found && hintsOf(found, "trial"),
      ),
      h(".columns.three.slices", card("Importance", { key: " importance" }, importanceList(answer)), slices),
    );
  },
};

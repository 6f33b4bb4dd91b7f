// Runs and trials side by side: their curves, their configs, and the best against compute spent.

import { chart, chartOf, joined, timeAxis, tip, withLogScale, withSpan } from "th/chart.js";
import { downloadCsv } from "th/csv.js";
import { h, memo } from "th/dom.js";
import {
  capital,
  count,
  countOf,
  duration,
  exact,
  largest,
  short,
  smallest,
  someOf,
  sortedNumbers,
} from "th/format.js";
import { icon } from "th/icons.js";
import { get, getAll, linkTo, linkToRun, set, toggled } from "th/route.js";
import { ask } from "th/source.js";
import { intervalOf } from "th/views/leaders.js";
import { axesOf, axisToggles, chartName } from "th/views/curves.js";
import {
  aside,
  badge,
  card,
  chosen,
  csvButton,
  empty,
  longName,
  picker,
  plainTable,
  swatch,
  toggle,
} from "th/widgets.js";

const MAX_PICKED = 8; // There are so many colours.
const CHART_PX = 320;

/** How the link names a trial of any run. */
export const pickOf = (run, id) => (run ? `${run}/${id}` : id);

export function compareButton() {
  const picked = getAll("runs").length + getAll("trials").length;
  return (
    picked > 0 &&
    h(
      "a.button.primary",
      { href: linkTo({ view: "compare", trial: null }) },
      icon("compare"),
      `Compare ${picked}`,
    )
  );
}

/** What was picked. A run is represented by its best trial. */
function sidesOf() {
  const runs = getAll("runs").map((run) => ({ run, parameter: "runs", pick: run }));
  const trials = getAll("trials").map((pick) => {
    const cut = pick.lastIndexOf("/");
    return { run: pick.slice(0, Math.max(0, cut)), id: pick.slice(cut + 1), parameter: "trials", pick };
  });
  const all = [...runs, ...trials].slice(0, MAX_PICKED);
  const isOneRun = all.every(({ run }) => run === all[0].run);
  return all.map((side, place) => {
    const head = ask("head", { run: side.run });
    const id = side.id ?? (head?.kind === "tune" ? head.best?.id : head?.first_trial);
    const trial = id && ask("trial", { run: side.run, trial: id });
    const label = trial?.label ?? id;
    const name = !side.id ? side.run : isOneRun ? label : `${side.run || head?.name}: ${label}`;
    return {
      ...side,
      id,
      head,
      trial,
      name,
      colour: `series-${place}`,
      absent: head?.absent ?? trial?.absent,
    };
  });
}

function chip({ name, colour, parameter, pick, absent, id, run, trial, head }) {
  const isRun = parameter === "runs";
  const remove = {
    "aria-label": `Remove ${name}`,
    onclick: () => set({ [parameter]: toggled(getAll(parameter), pick) }),
  };
  return h(
    "span.picked",
    { key: parameter + pick, title: absent },
    swatch(colour),
    absent
      ? longName(name)
      : h("a", { href: isRun ? linkToRun(run) : linkTo({ run, trial: id }) }, longName(name)),
    absent
      ? badge("missing", "not here")
      : isRun && head?.kind === "tune" && aside(trial ? "best trial" : "no best trial"),
    h("button.quiet", remove, icon("close")),
  );
}

/** `names` is JSON, so that it can be compared. Each of `curves` belongs to one of them. */
function curvesPlot(names, metric, byTime, isLog, mode, ...curves) {
  if (curves.includes(undefined)) return undefined;
  const lines = JSON.parse(names)
    .map((side, place) => ({ ...side, ...curves[place] }))
    .filter(({ x }) => x?.length);
  if (!lines.length)
    return { absent: curves.find((it) => it.absent)?.absent ?? "None of these has reported it." };
  const time = timeAxis(largest(lines.map(({ t }) => t.at(-1))), "training time");
  const data = lines.map(({ name, colour, x, t, y }) => {
    const values = mode ? bestSoFar(y, mode) : y;
    const describe = (at) => tip(name, `${metric} ${exact(values[at])} at iteration ${x[at]}`);
    const line = { color: colour, width: 2, shape: mode ? "hv" : "linear" };
    const style = {
      name,
      line,
      mode: x.length < 30 ? "lines+markers" : "lines",
      marker: { size: 5 },
    };
    return joined([{ x: byTime ? time.scaled(t) : x, y: values, describe }], style);
  });
  const layout = { xaxis: byTime ? time.axis : { title: "iteration" }, yaxis: {} };
  const legend = lines.map(({ name, colour }) => [name, colour]);
  const plot = withSpan({ data, layout, legend, scales: { x: byTime ? time.scale : 1 } }, spanOf(lines));
  return isLog ? withLogScale(plot) : plot;
}

function bestSoFar(values, mode) {
  let best = null;
  return values.map((value) => (best = value == null ? best : Math[mode](best ?? value, value)));
}

/** The range in which the curves are readable, if that leaves anything out. */
function spanOf(lines) {
  const ranges = lines.map(
    ({ y, span }) => span ?? [smallest, largest].map((end) => end(y.filter((it) => it != null))),
  );
  const sizeOf = (range) => Math.max(...range.map(Math.abs));
  const sizes = ranges.map(sizeOf).filter((it) => it > 0 && Number.isFinite(it));
  const near = ranges.filter((range) => !(sizeOf(range) > 1e4 * smallest(sizes))).flat();
  const isCut = near.length < 2 * ranges.length || lines.some(({ span }) => span);
  return isCut && near.length ? [smallest(near), largest(near)] : null;
}

function curveCards(sides, withBest) {
  const metrics = [...new Set(sides.flatMap(({ trial }) => trial.plotted))];
  const [metric, axes] = [chosen("metric", metrics), axesOf()];
  if (metric == null) return card("Curves", {}, empty("None of these has reported a number."));
  const curves = sides.map(({ run, id }) => ask("curve", { run, trial: id, metric }));
  const names = JSON.stringify(sides.map(({ name, colour }) => ({ name, colour })));
  const drawn = (name, byTime, mode) =>
    chartOf(
      chartName(`${name}.${metric}`, { ...axes, byTime }),
      CHART_PX,
      curvesPlot,
      names,
      metric,
      byTime,
      axes.isLog,
      mode,
      ...curves,
    );
  const mode = sides.flatMap(({ head }) => head?.objectives ?? []).find((it) => it.metric === metric)?.mode;
  return [
    card(
      metric,
      { key: "curves", tools: [picker("Metric", "metric", metrics), axisToggles()] },
      drawn("compare", axes.byTime, null),
    ),
    withBest &&
      mode &&
      card(
        `Best ${metric} so far`,
        { note: "Against each trial's training time" },
        drawn("best", true, mode),
      ),
  ];
}

/** `rows` are `[section, key, values]`. A value that is not the first column's is marked. */
function sideBySide(title, { note, tools, group }, sides, rows) {
  const head = sides.map(({ name, colour }) => h("th", h("span.titled", swatch(colour), longName(name))));
  const body = rows.map(([section, key, values], place) => [
    section !== rows[place - 1]?.[0] && h("tr.section", h("th", { colspan: sides.length + 1 }, section)),
    h(
      "tr",
      { "data-differs": differ(values) },
      h("th", longName(key)),
      values.map((value) =>
        h("td", value === values[0] ? exact(value ?? "–") : h("mark", exact(value ?? "–"))),
      ),
    ),
  ]);
  const columns = [
    ...["Section", "Key"].map((name, place) => ({ title: name, value: (row) => row[place] })),
    ...sides.map(({ name }, place) => ({ title: name, group, value: (row) => row[2][place] })),
  ];
  return card(
    title,
    { note, tools: [tools, csvButton(() => downloadCsv("comparison", columns, rows))] },
    rows.length > 0 &&
      h(".scrolls", h("table.plain.sides", h("thead", h("tr", h("td"), head)), h("tbody", body))),
  );
}

const differ = (values) => values.some((value) => value !== values[0]);

function configsCard(sides) {
  function rowsOf(section, part) {
    const each = sides.map(({ trial }) => new Map(trial[part]));
    const keys = new Set(each.flatMap((values) => [...values.keys()]));
    return [...keys].map((key) => [section, key, each.map((values) => values.get(key))]);
  }
  const config = rowsOf("Differences", "config");
  const [differing, same] = [true, false].map((wanted) => config.filter((row) => differ(row[2]) === wanted));
  const alike = get("show") === "differences" ? [] : same.map(([, ...rest]) => ["The same in all", ...rest]);
  const rows = [...differing, ...rowsOf("Latest values", "metrics"), ...alike];
  const verb = differing.length === 1 ? "differs" : "differ";
  const note = `${count(differing.length)} of ${countOf(config.length, "key")} ${verb}`;
  return sideBySide(
    "Configs",
    { note, tools: toggle("Only differences", "show", "differences"), group: "cells" },
    sides,
    rows,
  );
}

function runCards(runs) {
  const answer = ask("compare", {
    count: runs.length,
    ...Object.fromEntries(runs.map((run, place) => [`run${place}`, run])),
  });
  const plot = memo(
    "compute",
    (it) => (it?.plot ? { ...it.plot, scales: { x: it.plot.time_scale } } : it),
    answer,
  );
  const progress = card("Best against compute", { note: plot?.note }, chart("compute", CHART_PX, plot));
  if (!answer?.runs) return [progress];
  const { unit, equal_compute, differences, total } = answer;
  const bests = sortedNumbers(answer.runs.flatMap((it) => [it.best, it.best_at_equal_compute]));
  const sides = answer.runs.map((run, place) => ({ ...run, colour: `series-${place}` }));
  const rows = sides.map((it) => [
    h("span.titled", swatch(it.colour), longName(it.name)),
    badge(it.state),
    count(it.trials),
    count(it.failed),
    it.best == null
      ? "–"
      : [
          aside(`${it.metric} `),
          short(it.best, bests),
          intervalOf(it) && aside(` (confirmed, ${intervalOf(it)})`),
        ],
    duration(it.spent),
    equal_compute == null ? "" : short(it.best_at_equal_compute ?? "–", bests),
  ]);
  const equal = equal_compute == null ? ">" : `>Best after ${duration(equal_compute)} of it`;
  const note = total
    ? someOf(differences.length, total, "difference")
    : "Nothing that the runs recorded about their setup differs";
  return [
    progress,
    card(
      "Runs",
      { note: answer.notes.join(" ") },
      plainTable(["Run", "State", ">Trials", ">Failed", ">Best", `>${capital(unit)}`, equal], rows),
    ),
    sideBySide("How the runs were set up", { note }, sides, differences),
  ];
}

export default {
  name: "compare",
  title: "Compare",
  applies: ({ head, isSingle }) => !isSingle || head.kind === "tune" || head.sweeps.length > 1,
  describe({ isSingle }) {
    const sides = sidesOf();
    const where = isSingle
      ? "Tick trials under Trials"
      : "Tick runs under All runs, or trials under any run's Trials";
    if (!sides.length)
      return h(".view", card("Nothing is picked yet", {}, empty(`${where}, to see them side by side here.`)));
    const loaded = sides.filter(({ trial }) => trial?.config);
    const runs = [...new Set(sides.filter(({ head }) => head?.kind).map(({ run }) => run))];
    const [progress, summary, setup] = runs.length > 1 ? runCards(runs) : [];
    const picked = getAll("runs").length + getAll("trials").length;
    return h(
      ".view",
      h(
        ".toolbar",
        h(
          ".chips",
          sides.map(chip),
          picked > MAX_PICKED && aside(`Only the first ${MAX_PICKED} of ${picked} are shown.`),
        ),
        h("button", { onclick: () => set({ runs: null, trials: null }) }, "Clear"),
      ),
      summary,
      h(".columns.pairs-of", loaded.length > 0 && curveCards(loaded, !progress), progress),
      setup,
      loaded.length > 0 && configsCard(loaded),
    );
  },
};

// Which parameters matter, and which of their values do well.

import { chart, disposeCharts, plain, tip } from "th/chart.js";
import { fill, h, onChange, region } from "th/dom.js";
import { count, countOf, largest, number, percent, smallest } from "th/format.js";
import { orAbsent } from "th/source.js";
import { parallelChart } from "th/views/parallel.js";
import { BANDS, bandColor, bandsOf, scaleOf } from "th/views/scales.js";
import { card, empty, legend, meter, picker } from "th/widgets.js";

const [MAX_AXES, MAX_SLICES, LOG_ABOVE] = [10, 5, 1000];

function importanceList({ trials, needs, explained, shares }, names) {
  if (!names.length) return empty("No parameter varies.");
  if (explained == null) return empty(`This needs ${needs} ended trials, and there are ${trials}.`);
  const fit = `A random forest predicts ${percent(explained)} of the ranking of ${count(trials)} trials`;
  if (!shares) return empty(`${fit}, which is too little to say what matters.`);
  const ranked = names
    .map((name, place) => [name, shares[place]])
    .sort((a, b) => b[1] - a[1])
    .slice(0, MAX_AXES);
  const rows = ranked.map(([name, share]) => [
    h("span", { title: name }, name),
    meter([[share, "accent", name]], 1),
    h("b", percent(share)),
  ]);
  return [
    h(".importance", rows),
    h("p.note", `${fit}. Each share is what it loses when that parameter is shuffled.`),
  ];
}

function drawSlice(plot, scale, result, trials, bands) {
  const order = trials.map((_, place) => place).sort((a, b) => bands[a] - bands[b]);
  const tints = Array.from({ length: BANDS }, (_, band) => bandColor(band));
  const trace = {
    mode: "markers",
    x: order.map((it) => scale.places[it]),
    y: order.map((it) => trials[it].value),
    customdata: order.map((it) => trials[it].id),
    hovertext: order.map((it) =>
      tip(
        trials[it].label,
        `${scale.name}: ${scale.textAt(it)}`,
        `${result.name}: ${number(trials[it].value)}`,
      ),
    ),
    hoverinfo: "text",
    marker: { color: order.map((it) => tints[bands[it]]), size: trials.length > 150 ? 4.5 : 7, opacity: 0.9 },
  };
  plot.draw([trace], {
    xaxis: {
      tickvals: scale.ticks.map(([place]) => place),
      ticktext: scale.ticks.map(([, text]) => plain(text)),
      range: [-0.08, 1.08],
    },
    yaxis: { title: result.name, type: result.log ? "log" : "linear" },
  });
}

export default {
  name: "parameters",
  title: "Parameters",
  applies: (head) => head.kind === "tune",
  create(page) {
    const metric = picker("Metric", page.refresh);
    const reset = h("button", { hidden: true, onclick: () => parallel.clear() });
    const parallel = parallelChart((kept) => {
      reset.hidden = kept == null;
      reset.textContent = `${countOf(kept ?? 0, "trial")} in range: show all`;
    });
    const [key, importance] = [region(".legend", legend), region("div", importanceList)];
    const top = card("Parallel coordinates", { tools: [reset, metric] }, parallel, key);
    const importanceCard = card("Importance", {}, importance);
    const grid = h(".columns.three.slices");
    const lay = onChange((names) => {
      disposeCharts(grid);
      fill(
        grid,
        importanceCard,
        names.map((name) => card(name, {}, chart(200))),
      );
    });

    const draw = onChange((answer, name, mode) => {
      const { trials, axes } = answer;
      if (!trials?.length) {
        disposeCharts(grid);
        lay([]);
        importance.show({}, []);
        return parallel.blank(answer.absent ?? "No trial has a result yet.");
      }
      const values = trials.map(({ value }) => value);
      const result = {
        name,
        values,
        log: smallest(values) > 0 && largest(values) > LOG_ABOVE * smallest(values),
      };
      const bands = bandsOf(values, mode === "min");
      const share = (axis) => answer.importance.shares?.[axes.indexOf(axis)] ?? 0;
      const leading = [...axes].sort((a, b) => share(b) - share(a)).slice(0, MAX_AXES);
      parallel.show([...axes.filter((axis) => leading.includes(axis)), result].map(scaleOf), trials, bands);
      const [low, high] = mode ? ["worst", "best"] : ["lowest", "highest"];
      key.show([
        [`${high} ${name}`, "band-4"],
        ["in between", "band-2"],
        [low, "band-0"],
      ]);
      importance.show(
        answer.importance,
        axes.map((axis) => axis.name),
      );
      const sliced = axes.filter((axis) => leading.slice(0, MAX_SLICES).includes(axis));
      lay(sliced.map((axis) => axis.name));
      grid
        .querySelectorAll(".chart")
        .forEach((plot, place) => drawSlice(plot, scaleOf(sliced[place]), result, trials, bands));
    });

    return {
      element: h(".view", top, grid),
      async update({ metrics, objective }) {
        metric.offer(metrics);
        const name = metric.value;
        const answer = metrics.length ? await page.ask("parameters", { metric: name }).catch(orAbsent) : {};
        const notes = [
          answer.trials?.length < answer.total &&
            `${count(answer.trials.length)} of ${count(answer.total)} trials: the best and an even sample.`,
          answer.axes?.length > MAX_AXES && `${MAX_AXES} of ${answer.axes.length} parameters.`,
          answer.configs_changed && "Configs changed during the run, and these are the last.",
          "Drag along an axis to keep a range.",
        ];
        top.say(notes.filter(Boolean).join(" "));
        draw(answer, name, name === objective?.metric ? objective.mode : null);
      },
    };
  },
};

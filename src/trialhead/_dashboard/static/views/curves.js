// Learning curves, by trial for a sweep and by rank for a trainer, for each metric that the reader picks.

import { chart, withLogScale } from "th/chart.js";
import { h, memo } from "th/dom.js";
import { get, getAll, set, toggled } from "th/route.js";
import { card, empty, pressable, searchBox, toggle } from "th/widgets.js";

const SHOWN_AT_FIRST = { tune: 4, train: 6 };
const NONE = " "; // In the link, where no metric is picked.
const SEARCHED_ABOVE = 12;

export const axisToggles = () => [toggle("By time", "x", "time"), toggle("Log scale", "y", "log")];
export const axesOf = () => ({ byTime: get("x") === "time", isLog: get("y") === "log" });

/** A zoom belongs to one metric on one pair of axes. */
export const chartName = (name, { byTime, isLog }) => `${name}${byTime ? ".time" : ""}${isLog ? ".log" : ""}`;

function plotOf(answer, byTime, isLog) {
  if (!answer?.data) return answer;
  const layout = { ...answer.layout, xaxis: answer.time_axis };
  const plot = byTime ? { ...answer, layout, across: "t", scales: { x: answer.time_scale } } : answer;
  return isLog ? withLogScale(plot) : plot;
}

export function curveCard(page, metric, height, axes = {}) {
  const answer =
    metric == null ? { absent: "Nothing has been reported yet." } : page.ask("curves", { metric });
  const name = chartName(`curves.${metric}`, axes);
  const plot = memo(name, plotOf, answer, axes.byTime, axes.isLog);
  return card(metric ?? "Learning curves", { note: answer?.note }, chart(name, height, plot));
}

export default {
  name: "curves",
  title: "Curves",
  describe(page) {
    const { metrics, kind } = page.head;
    if (!metrics.length) return h(".view", empty("No numeric metric has been reported yet."));
    const picked = get("metrics") ? getAll("metrics") : metrics.slice(0, SHOWN_AT_FIRST[kind]);
    function flip(metric) {
      const next = toggled(picked, metric).filter((it) => it !== NONE);
      set({ metrics: next.length ? next : NONE });
    }
    const wanted = (get("metrics.find") ?? "").toLowerCase();
    const chips = metrics
      .filter((metric) => metric.toLowerCase().includes(wanted))
      .map((metric) => pressable(metric, picked.includes(metric), () => flip(metric)));
    const search = metrics.length > SEARCHED_ABOVE && searchBox("Find a metric", "metrics.find");
    const height = metrics.length < 3 ? 440 : kind === "tune" ? 300 : 250;
    const cards = metrics
      .filter((it) => picked.includes(it))
      .map((it) => curveCard(page, it, height, axesOf()));
    return h(
      ".view",
      h(".toolbar", h(".chips", { "data-pane": "metrics" }, chips), h(".tools", search, axisToggles())),
      cards.length ? h(".columns.pairs-of", cards) : empty("Pick a metric above."),
    );
  },
};

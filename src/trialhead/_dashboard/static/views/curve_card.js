// One metric's learning curves: by trial for a sweep, by rank for a trainer.

import { chart, joined, timeAxis, tip } from "th/chart.js";
import { onChange, region } from "th/dom.js";
import { count, number } from "th/format.js";
import { orAbsent } from "th/source.js";
import { color, seriesColor } from "th/theme.js";
import { card, legend } from "th/widgets.js";

const GROUPS = ["stopped", "waiting", "paused", "finished", "failed", "running", "best"];
const ENDS = { stopped: "x-thin", failed: "triangle-down" };
const NAMES = { stopped: "stopped early" };
const MAX_NAMED_RANKS = 8;

function lastPoint(line) {
  const last = Math.max(
    0,
    line.y.findLastIndex((value) => value != null),
  );
  return { ...line, x: [line.x[last]], y: [line.y[last]], describe: () => line.describe(last) };
}

function sweep(lines, best) {
  const opacity = Math.max(0.3, Math.min(0.8, 5 / Math.sqrt(lines.length)));
  const groups = GROUPS.map((name) => [
    name,
    lines.filter(({ id, state }) => (id === best ? "best" : state) === name),
  ]);
  const shown = groups.filter(([, members]) => members.length);
  const traces = shown.flatMap(([name, members]) => {
    const [tint, isBest] = [color(name), name === "best"];
    const marker = { color: tint, symbol: ENDS[name] ?? "circle", size: isBest || ENDS[name] ? 7 : 5 };
    return [
      joined(members, {
        name,
        line: { color: tint, width: isBest ? 2.8 : 1.3 },
        opacity: isBest || name === "running" ? 1 : opacity,
      }),
      joined(members.map(lastPoint), {
        name: `${name} ends`,
        mode: "markers",
        marker: { ...marker, line: { color: tint, width: name === "stopped" ? 1.5 : 0 } },
      }),
    ];
  });
  return [traces, shown.reverse().map(([name]) => [NAMES[name] ?? name, name, ENDS[name] ?? "line"])];
}

function training(lines, saved) {
  const mode = lines.every(({ x }) => x.length < 3) ? "lines+markers" : "lines";
  const traces = lines.map((line) => {
    const style = { color: seriesColor(line.rank), width: line.rank ? 1.3 : 2 };
    return joined([line], { name: line.label, mode, line: style });
  });
  const marker = {
    symbol: "diamond",
    size: 7,
    color: color("card"),
    line: { color: color("text"), width: 1.3 },
  };
  const named = lines.length > 1 ? lines.slice(0, MAX_NAMED_RANKS) : [];
  return [
    [...traces.reverse(), joined([saved], { name: "checkpoints", mode: "markers", marker })],
    [
      ...named.map(({ label, rank }) => [label, `series-${rank % 8}`]),
      ...(saved.x.length ? [["checkpoint", "text", "diamond"]] : []),
    ],
  ];
}

export function curveCard(page, height, tools = []) {
  const [plot, key] = [chart(height), region(".legend", legend)];
  const element = card("Learning curves", { tools }, plot, key);

  const draw = onChange((answer, metric, kind, best, { byTime, log }) => {
    if (!answer.series?.length) {
      key.show([]);
      return plot.blank(answer.absent ?? "Nothing has been reported yet.");
    }
    const step = kind === "tune" ? "iteration" : "report";
    const time = timeAxis(
      answer.series.map(({ t }) => t.at(-1)),
      "training time",
    );
    const line = (series, label) => ({
      ...series,
      label,
      x: byTime ? time.scaled(series.t) : series.x,
      describe: (place) =>
        tip(label, `${metric} ${number(series.y[place])} at ${step} ${series.x[place]}`, series.why),
    });
    const lines = answer.series.map((series) => line(series, series.label ?? `rank ${series.rank}`));
    const [traces, entries] =
      kind === "tune" ? sweep(lines, best) : training(lines, line(answer.saved, "checkpoint"));
    const isShort = !byTime && answer.series.every(({ x }) => x.at(-1) < 6);
    plot.draw(traces, {
      xaxis: { title: byTime ? time.title : step, dtick: isShort ? 1 : undefined },
      yaxis: { type: log ? "log" : "linear" },
      uirevision: `${metric} ${byTime} ${log}`,
    });
    key.show(entries);
  });

  element.update = async (head, metric, options = {}) => {
    const answer = metric == null ? {} : await page.ask("curves", { metric }).catch(orAbsent);
    const how = head.kind === "tune" ? "trials: the best, the running and an even sample" : "ranks";
    element.say(
      answer.sampled < answer.total ? `${count(answer.sampled)} of ${count(answer.total)} ${how}` : "",
      metric,
    );
    draw(answer, metric, head.kind, head.best?.id, options);
  };
  return element;
}

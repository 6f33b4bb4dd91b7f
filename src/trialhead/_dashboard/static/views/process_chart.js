// One job's memory over time, stacked by process.

import { chart, timeAxis, tip } from "th/chart.js";
import { h, onChange, region } from "th/dom.js";
import { byteUnit, bytes, largest } from "th/format.js";
import { seriesColor } from "th/theme.js";
import { legend } from "th/widgets.js";

const MIN_FOR_AREA = 3;
const area = (color) => ({
  stackgroup: "all",
  mode: "lines",
  line: { color, width: 1.5 },
  fillcolor: `${color}40`,
});
const bars = (color) => ({ type: "bar", marker: { color: `${color}40`, line: { color, width: 1.5 } } });

export function processChart(height) {
  const [plot, key] = [chart(height), region(".legend", legend)];
  const element = h("div", plot, key);
  element.show = onChange((processes) => {
    if (!processes?.t.length) return plot.blank("Memory has not been sampled yet.");
    const { t, series } = processes;
    const [time, [unit, scale]] = [timeAxis(t), byteUnit(largest(series.flatMap(([, sizes]) => sizes)))];
    const traces = series.map(([name, sizes], place) => ({
      x: time.scaled(t),
      y: sizes.map((size) => size / scale),
      ...(t.length < MIN_FOR_AREA ? bars : area)(seriesColor(place)),
      hovertext: sizes.map((size) => tip(name, bytes(size))),
      hoverinfo: "text",
    }));
    const yaxis = { ticksuffix: ` ${unit}`, rangemode: "tozero" };
    plot.draw(traces, { barmode: "stack", bargap: 0.8, xaxis: { title: time.title }, yaxis });
    key.show(series.map(([name], place) => [name, `series-${place % 8}`, "box"]));
  });
  return element;
}

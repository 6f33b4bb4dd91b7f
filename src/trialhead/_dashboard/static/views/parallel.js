// Parallel coordinates from SVG lines. Dragging along an axis keeps the trials in that range.

import { chart, joined, plain, tip } from "th/chart.js";
import { clipped } from "th/format.js";
import { color } from "th/theme.js";
import { BANDS, bandColor } from "th/views/scales.js";

function frameOf(scales, ranges) {
  const label = (x, y, text, more) => ({ x, y, text, showarrow: false, ...more });
  const annotations = scales.flatMap(({ name, ticks }, x) => [
    label(x, 1.1, `<b>${plain(clipped(name, 22))}</b>`, { font: { color: color("text"), size: 12 } }),
    ...ticks.map(([y, text]) =>
      label(x, y, plain(text), {
        xanchor: "right",
        xshift: -4,
        bgcolor: `${color("card")}e6`,
        borderpad: 1,
        font: { color: color("text") },
      }),
    ),
  ]);
  const shapes = scales.flatMap(({ name }, x) => {
    const rule = (y0, y1, tint, width) => ({
      type: "line",
      x0: x,
      x1: x,
      y0,
      y1,
      line: { color: color(tint), width },
    });
    return [
      rule(-0.02, 1.02, "muted", 1),
      ...(ranges.has(name) ? [rule(...ranges.get(name), "best", 6)] : []),
    ];
  });
  return { annotations, shapes };
}

/** `onFilter` gets how many trials are within the dragged ranges, or null if there are none. */
export function parallelChart(onFilter) {
  const ranges = new Map();
  let [shown, revision] = [null, 0];

  function plotly_selected(event) {
    if (!event?.range) return;
    const [[left, right], [bottom, top]] = [event.range.x, event.range.y];
    const { scales } = shown;
    const { name } = scales[Math.max(0, Math.min(scales.length - 1, Math.round((left + right) / 2)))];
    ranges.set(name, [Math.max(-0.02, Math.min(bottom, top)), Math.min(1.02, Math.max(bottom, top))]);
    revision += 1;
    setTimeout(draw); // Plotly is still finishing the selection.
  }

  const element = chart(340, { plotly_selected });

  function draw() {
    const { scales, trials, bands } = shown;
    const isWithin = (trial) =>
      scales.every(({ name, places }) => {
        const [low, high] = ranges.get(name) ?? [];
        return low == null || (places[trial] != null && places[trial] >= low && places[trial] <= high);
      });
    const lines = trials.map(({ id, label }, trial) => {
      const text = tip(label, ...scales.map(({ name, textAt }) => `${name}: ${textAt(trial)}`));
      const band = isWithin(trial) ? bands[trial] : -1;
      return {
        id,
        band,
        x: scales.map((_, x) => x),
        y: scales.map(({ places }) => places[trial]),
        describe: () => text,
      };
    });
    const kept = lines.filter(({ band }) => band >= 0).length;
    const opacity = Math.max(0.3, Math.min(0.9, 6 / Math.sqrt(kept)));
    const traces = Array.from({ length: BANDS + 1 }, (_, place) => {
      const band = place - 1;
      const line = {
        color: band < 0 ? color("grid") : bandColor(band),
        width: lines.length > 150 ? 0.9 : band === BANDS - 1 ? 1.6 : 1.1,
      };
      const style = {
        line,
        opacity: band < 0 ? 1 : band === BANDS - 1 ? Math.max(opacity, 0.7) : opacity,
        connectgaps: false,
        ...(band < 0 && { hoverinfo: "skip" }),
      };
      return joined(
        lines.filter((it) => it.band === band),
        style,
      );
    });
    // Plotly allows a selection only where some trace has markers.
    const anchor = { x: [0], y: [0], mode: "markers", marker: { opacity: 0 }, hoverinfo: "skip" };
    element.draw([...traces, anchor], {
      ...frameOf(scales, ranges),
      dragmode: "select",
      selections: [],
      uirevision: revision,
      xaxis: { visible: false, range: [-0.09 * scales.length, scales.length - 1 + 0.07 * scales.length] },
      yaxis: { visible: false, range: [-0.06, 1.16] },
    });
    onFilter(ranges.size ? kept : null);
  }

  element.show = (scales, trials, bands) => {
    shown = { scales, trials, bands };
    draw();
  };
  element.clear = () => {
    ranges.clear();
    draw();
  };
  return element;
}

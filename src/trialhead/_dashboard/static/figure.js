// Draws a plot as SVG. It knows the part of Plotly's terms that `_present/plots` and the views use.
// Plotly itself takes longer to load than all else on the page together.

import { h } from "th/dom.js";
import { largest, smallest } from "th/format.js";
import { linearTicks, logTicks, tickText } from "th/ticks.js";

const [CHARACTER_PX, TITLE_PX, TICK_PX] = [6.6, 18, { x: 90, y: 48 }];
const OVERHANG_PX = 6; // A marker on the edge is drawn whole.
const FARTHEST_PX = 1e5;
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&#36;": "$", "&#37;": "%" };
// Outlines around a point, for a marker whose half size is `r`. A circle is a dot with round ends.
const SYMBOLS = {
  circle: () => "h0",
  "x-thin": (r) => `m${-r} ${-r}l${2 * r} ${2 * r}m0 ${-2 * r}l${-2 * r} ${2 * r}`,
  "triangle-down": (r) => `m${-r} ${-r}h${2 * r}l${-r} ${2 * r}z`,
  "triangle-up": (r) => `m${-r} ${r}h${2 * r}l${-r} ${-2 * r}z`,
  diamond: (r) => `m0 ${-1.3 * r}l${1.3 * r} ${1.3 * r}l${-1.3 * r} ${1.3 * r}l${-1.3 * r} ${-1.3 * r}z`,
};

/** Python escapes its texts for Plotly. */
const unescaped = (text) => String(text).replace(/&#?\w+;/g, (entity) => ENTITIES[entity] ?? entity);
const titleOf = ({ title }) => (title?.text == null ? title : unescaped(title.text));
const tint = (name) => `var(--${name})`;

/** Many lines as one trace with gaps, and each stacked trace on top of those before it. */
function tracesOf({ data, across = "x" }) {
  const stacks = new Map();
  return data.map(({ lines, ...trace }) => {
    if (trace.stackgroup) {
      const under = stacks.get(trace.stackgroup) ?? trace.y.map(() => 0);
      stacks.set(
        trace.stackgroup,
        under.map((it, at) => it + trace.y[at]),
      );
      return { ...trace, under, y: stacks.get(trace.stackgroup) };
    }
    if (!lines) return trace.fill ? { ...trace, under: trace.y.map(() => 0) } : trace;
    const column = (values) => lines.flatMap((line) => [...values(line), null]);
    const repeated = (key) => column((line) => line.y.map(() => line[key]));
    const [x, y] = [column((line) => line[across]), column((line) => line.y)];
    return {
      ...trace,
      x,
      y,
      customdata: repeated("id"),
      text: repeated("text"),
      hovertext: repeated("hovertext"),
    };
  });
}

function valuesOn(axis, traces, shapes) {
  const ofTrace = ({ x, y, base, error_y }) => {
    if (axis === "x") return base ? [...base, ...base.map((start, at) => start + x[at])] : x;
    return error_y ? y.flatMap((it, at) => [it - error_y.array[at], it + error_y.array[at]]) : y;
  };
  return [...traces.flatMap(ofTrace), ...shapes.map((shape) => shape[`${axis}0`])].filter((it) => it != null);
}

/** As in Plotly, the `range` of a log axis is in powers of ten. */
function axisOf(name, settings, values, length) {
  const isLog = settings.type === "log";
  const [warp, unwarp] = isLog ? [Math.log10, (it) => 10 ** it] : [Number, Number];
  const usable = isLog ? values.filter((it) => it > 0) : values;
  const [least, most] = usable.length ? [warp(smallest(usable)), warp(largest(usable))] : [0, 1];
  const margin =
    (most - least) * (name === "y" ? 0.06 : settings.tickvals ? 0.12 : 0.02) || Math.abs(most) / 10 || 1;
  const range = settings.range ?? [settings.rangemode === "tozero" ? 0 : least - margin, most + margin];
  const [low, high] = [smallest(range), largest(range)].map(unwarp);
  const count = Math.max(3, length / TICK_PX[name]);
  const leastStep = settings.dtick ?? (name === "x" && values.every(Number.isInteger) ? 1 : 0);
  const marks =
    settings.tickvals ?? (isLog ? logTicks(low, high, count) : linearTicks(low, high, count, leastStep));
  const textOf = (value, at) =>
    settings.ticktext ? unescaped(settings.ticktext[at]) : tickText(value) + (settings.ticksuffix ?? "");
  const ticks = marks
    .map((value, at) => [value, textOf(value, at)])
    .filter(([value]) => value >= low && value <= high);
  const isShown = settings.visible !== false;
  return {
    range,
    unwarp,
    ticks: isShown ? ticks : [],
    title: isShown && titleOf(settings),
    widest: CHARACTER_PX * largest([0, ...(isShown ? ticks : []).map(([, text]) => text.length)]),
    shareOf: (value) => (value == null ? NaN : (warp(value) - range[0]) / (range[1] - range[0])),
  };
}

/** A mark at the edge for each point beyond it. */
function offTheChart(traces, y) {
  const sides = [
    ["triangle-up", 0.98, (share) => share > 1],
    ["triangle-down", 0.02, (share) => share < 0],
  ];
  return traces.flatMap((trace) =>
    sides.flatMap(([symbol, share, isBeyond]) => {
      const places = [...trace.y.keys()].filter((at) => isBeyond(y.shareOf(trace.y[at])));
      const each = (value) => places.map(value);
      const marks = {
        name: "off the chart",
        mode: "markers",
        x: each((at) => trace.x[at]),
        y: each(() => y.unwarp(y.range[0] + share * (y.range[1] - y.range[0]))),
        customdata: each((at) => trace.customdata?.[at]),
        hovertext: each((at) => [...tooltipOf(trace, at), "off the chart"]),
        marker: { symbol, size: 8, color: trace.marker?.color ?? trace.line.color },
      };
      return places.length ? [marks] : [];
    }),
  );
}

/** Its lines. A view gives them as they are, and Python as a template. */
export function tooltipOf(trace, at, across = "") {
  const { hovertemplate, name, x, y } = trace;
  function number(value) {
    const rounded = Number(value.toPrecision(7));
    return tickText(Number.isInteger(rounded) && Math.abs(value) < 1e6 ? value : rounded);
  }
  if (!hovertemplate)
    return (
      trace.hovertext?.[at] ??
      [name && unescaped(name), `${number(y[at])} at ${number(x[at])}`].filter(Boolean)
    );
  const field = (_, key) => (key === "x" || key === "y" ? number(trace[key][at]) : (trace[key]?.[at] ?? ""));
  const template = hovertemplate.replace("%{xaxis.title.text}", across).replace(/<\/?(b|extra)>/g, "");
  return template.split("<br>").map((line) => unescaped(line.replace(/%\{(\w+)[^}]*\}/g, field)));
}

function linePath(points, shape) {
  const steps = { hv: ([x, y]) => `H${x}V${y}`, vh: ([x, y]) => `V${y}H${x}` };
  const step = steps[shape] ?? ((point) => `L${point}`);
  return points.map((point, at) => (!point ? "" : points[at - 1] ? step(point) : `M${point}h0`)).join("");
}

function markersOf({ marker = {}, line }, points) {
  const { symbol = "circle", size = 5, color = line?.color } = marker;
  const outline = SYMBOLS[symbol](size / 2);
  const edge = symbol === "circle" ? { color, width: size } : (marker.line ?? { color, width: 0 });
  const stroke = `stroke: ${tint(edge.color)}; stroke-width: ${edge.width}`;
  const style = `fill: ${tint(color)}; ${stroke}; opacity: ${marker.opacity ?? 1}`;
  return h("path", { style, d: points.map((point) => (point ? `M${point}${outline}` : "")).join("") });
}

function barsOf({ boxes, marker }) {
  const d = boxes.map(([left, top, right, bottom]) => `M${left} ${top}H${right}V${bottom}H${left}z`).join("");
  return h("path", {
    d,
    style: `fill: ${tint(marker.color)}; stroke: ${tint(marker.line.color)}; stroke-width: ${marker.line.width}`,
  });
}

function traceOf(trace, pointAt) {
  const { x, y, points, line, mode = "", under, error_y } = trace;
  if (trace.boxes) return barsOf(trace);
  const stroke = (d, { color, width, thickness }) =>
    h("path", { d, style: `stroke: ${tint(color)}; stroke-width: ${width ?? thickness}` });
  const floor = under?.map((it, at) => `L${pointAt(x[at], it)}`).reverse();
  const errors = error_y?.array.map(
    (it, at) => `M${pointAt(x[at], y[at] - it)}L${pointAt(x[at], y[at] + it)}`,
  );
  return h(
    "g",
    { opacity: trace.opacity },
    floor &&
      h("path", {
        d: `${linePath(points, line.shape)}${floor.join("")}z`,
        style: `fill: ${tint(line.color)}; opacity: 0.22`,
      }),
    mode.includes("lines") && stroke(linePath(points, line.shape), line),
    errors && stroke(errors.join(""), error_y),
    mode.includes("markers") && markersOf(trace, points),
  );
}

function axesOf({ x, y, area, isSlanted, layout, height }, [across, up]) {
  const { left, right, top, bottom } = area;
  const grid = [
    ...x.ticks.map(([value]) => `M${across(value)} ${top}V${bottom}`),
    ...(layout.yaxis.showgrid === false ? [] : y.ticks).map(([value]) => `M${left} ${up(value)}H${right}`),
  ];
  const label = (kind, text, at, angle = 0) =>
    h(`text.${kind}`, { transform: `translate(${at}) rotate(${angle})` }, text);
  return [
    h("path.grid-lines", { d: grid.join("") }),
    x.ticks.map(([value, text]) =>
      label(isSlanted ? "x-tick.slanted" : "x-tick", text, [across(value), bottom + 14], isSlanted ? -30 : 0),
    ),
    y.ticks.map(([value, text]) => label("y-tick", text, [left - 8, up(value)])),
    x.title && label("x-title", x.title, [(left + right) / 2, height - 8]),
    y.title && label("y-title", y.title, [7, (top + bottom) / 2], -90),
  ];
}

/**
 * `ranges` replace those of the plot's axes, by "x" and "y", and null makes one fit all values.
 * Gives the `svg`, the two axes, the `area` between them, and the `traces` with their `points` or `boxes` in pixels.
 */
export function figureOf(plot, width, height, ranges) {
  const layout = { xaxis: {}, yaxis: {}, shapes: [], ...plot.layout };
  const traces = tracesOf(plot);
  const [x, y] = Object.entries({ x: width - 60, y: height - 40 }).map(([name, length]) => {
    const settings = { ...layout[`${name}axis`], ...(name in ranges && { range: ranges[name] }) };
    return axisOf(name, settings, valuesOn(name, traces, layout.shapes), length);
  });
  if (plot.spans?.yaxis && !("y" in ranges)) traces.push(...offTheChart(traces, y));
  const left = Math.min(width / 2, y.widest + 12 + (y.title ? TITLE_PX : 0));
  const isSlanted = x.widest * x.ticks.length > width - left;
  const bottom = height - 24 - (x.title ? TITLE_PX : 0) - (isSlanted ? x.widest / 2 : 0);
  const area = { left, right: width - 14, top: OVERHANG_PX, bottom };
  const pixel = (from, to, share) =>
    Math.round(10 * Math.max(-FARTHEST_PX, Math.min(FARTHEST_PX, from + share * (to - from)))) / 10;
  const [across, up] = [
    (it) => pixel(left, area.right, x.shareOf(it)),
    (it) => pixel(bottom, area.top, y.shareOf(it)),
  ];
  const pointAt = (a, b) => (Number.isNaN(across(a) + up(b)) ? null : [across(a), up(b)]);
  for (const [place, trace] of traces.entries()) {
    const [half, lanes] = [trace.width / 2, trace.y];
    const boxes = trace.base?.map((start, at) => [
      across(start),
      up(lanes[at] - half),
      across(start + trace.x[at]),
      up(lanes[at] + half),
    ]);
    traces[place] = {
      ...trace,
      boxes,
      points: boxes ? [] : trace.x.map((it, at) => pointAt(it, trace.y[at])),
    };
  }
  const rules = layout.shapes.map(({ x0, x1, y0, y1, line }) => {
    const [from, to] = x0 == null ? [left, area.right] : [x0, x1].map(across);
    const [start, end] = y0 == null ? [area.top, bottom] : [y0, y1].map(up);
    const d = `M${from} ${start}L${to} ${end}`;
    return h("path", {
      d,
      style: `stroke: ${tint(line.color)}; stroke-width: ${line.width}`,
      "stroke-dasharray": line.dash && "4 4",
    });
  });
  const figure = { x, y, area, traces, layout, isSlanted, height };
  const window = {
    x: left - OVERHANG_PX,
    y: 0,
    width: area.right - left + 2 * OVERHANG_PX,
    height: bottom + OVERHANG_PX,
  };
  const marks = h(
    "svg.marks",
    { ...window, viewBox: Object.values(window).join(" ") },
    rules,
    traces.map((it) => traceOf(it, pointAt)),
  );
  return { ...figure, svg: h("svg", { width, height }, axesOf(figure, [across, up]), marks) };
}

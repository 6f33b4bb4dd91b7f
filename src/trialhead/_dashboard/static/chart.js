// Plotly, in the page's colours. Only SVG traces are used, so no chart needs WebGL.
// A plot is as `_present/plots` describes it. It may also have `scales`: what one unit of `x` and of `y` stands for.

import { h, memo, redraw } from "th/dom.js";
import { byteUnit, largest, smallest, timeUnit } from "th/format.js";
import { get, go, set } from "th/route.js";
import { color } from "th/theme.js";
import { legend } from "th/widgets.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false };
const ENTITIES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", $: "&#36;", "%": "&#37;" };
const AXES = ["x", "y"];
const WHOLE = "all"; // In place of a zoom: also the values that would flatten the others.
const painted = new Map();
const resizes = new ResizeObserver(() => requestAnimationFrame(redraw));
let isDragging = false;

/** Plotly reads tags and formulas in every label, so all text from a run must pass through this. */
export const plain = (text) => String(text).replace(/[&<>$%]/g, (character) => ENTITIES[character]);

/** A tooltip: a bold line, then others. */
export const tip = (title, ...lines) =>
  [`<b>${plain(title)}</b>`, ...lines.filter(Boolean).map(plain)].join("<br>");

/** An axis in the unit that suits its largest value. `scaled` puts values in that unit. */
function unitAxis(scale, axis) {
  return { scale, axis, scaled: (values) => values.map((value) => (value == null ? null : value / scale)) };
}

export function timeAxis(longest, title = "time since the start") {
  const [unit, scale] = timeUnit(longest);
  return unitAxis(scale, { title: `${title} (${unit})` });
}

export function byteAxis(most) {
  const [unit, scale] = byteUnit(most);
  return unitAxis(scale, { ticksuffix: ` ${unit}`, rangemode: "tozero" });
}

export const uprightRule = (x, line) => ({ type: "line", yref: "paper", y0: 0, y1: 1, x0: x, x1: x, line });

export const dashedRule = (y, more = { xref: "paper", x0: 0, x1: 1 }) => ({
  type: "line",
  y0: y,
  y1: y,
  line: { color: "muted", width: 1, dash: "dash" },
  ...more,
});

/** Many lines as one trace, which draws far faster than a trace for each. */
export function joined(lines, style) {
  const column = (values) => lines.flatMap((line) => [...values(line), null]);
  return {
    mode: "lines",
    hoverinfo: "text",
    x: column(({ x }) => x),
    y: column(({ y }) => y),
    hovertext: column(({ x, describe }) => x.map((_, place) => describe(place))),
    customdata: column(({ x, id }) => x.map(() => id)),
    ...style,
  };
}

/** The zoomed range of each axis that has one, in seconds, bytes and the like, so that it outlives a unit. */
export function zoomOf(name) {
  const numbers = (get(`zoom.${name}`) ?? "").split("_").map(parseFloat);
  const ranges = AXES.map((axis, place) => [axis, numbers.slice(2 * place, 2 * place + 2)]);
  return Object.fromEntries(ranges.filter(([, range]) => range.filter(Number.isFinite).length === 2));
}

/**
 * `name` keeps its zoom apart in the link, and `plot` is undefined while it loads.
 * A click on a point whose `customdata` is a trial's id opens that trial, unless there is an `onClick`.
 */
export function chart(name, height, plot, onClick) {
  const style = `height: ${plot?.layout?.height ?? height}px`;
  if (!plot?.data) return h(".chart", { key: name, style }, plot && h("p.empty", plot.absent));
  const zoom = get(`zoom.${name}`);
  const rezoom = (text, to) => h("button.rezoom", { onclick: () => set({ [`zoom.${name}`]: to }) }, text);
  return [
    h(
      ".chart",
      { key: name, style },
      h(".plot", { "data-chart": name, drawn: (element) => paint(element, name, plot, onClick) }),
      zoom ? rezoom("Reset zoom", null) : plot.spans && rezoom("Show all", WHOLE),
    ),
    plot.legend?.length > 0 && legend(plot.legend),
  ];
}

/** A chart of `make(...inputs)`, which is made again only when they change. The first is an answer. */
export function chartOf(name, height, make, ...inputs) {
  const plot =
    inputs[0] === undefined || inputs[0]?.absent ? inputs[0] : memo(`plot ${name}`, make, ...inputs);
  return chart(name, height, plot);
}

/** The plot with its y axis on a log scale, and its `spans` kept. */
export function withLogScale(plot) {
  const span = plot.spans?.yaxis;
  const values = span && plot.data.flatMap((trace) => trace.y ?? trace.lines.flatMap(({ y }) => y));
  const shown = values?.filter((it) => it > 0 && it <= span[1]).map(Math.log10);
  const range = shown?.length ? [smallest(shown) - 0.1, largest(shown) + 0.1] : undefined;
  return { ...plot, layout: { ...plot.layout, yaxis: { ...plot.layout.yaxis, type: "log", range } } };
}

/** The plot with its y axis kept to `span`, if there is one. */
export function withSpan(plot, span) {
  if (!span) return plot;
  const margin = 0.08 * (span[1] - span[0] || Math.abs(span[1]) || 1);
  const yaxis = { ...plot.layout.yaxis, range: [span[0] - margin, span[1] + margin] };
  return { ...plot, spans: { yaxis: span }, layout: { ...plot.layout, yaxis } };
}

export const hasUnpaintedChart = () => [...document.querySelectorAll(".plot")].some((it) => !painted.has(it));

export function disposeOfRemovedCharts() {
  for (const element of painted.keys()) {
    if (element.isConnected) continue;
    painted.delete(element);
    resizes.unobserve(element);
    Plotly.purge(element);
  }
}

function paint(element, name, plot, onClick) {
  if (!window.Plotly || isDragging) return;
  const { clientWidth: width, clientHeight: height } = element;
  const look = [width, height, document.documentElement.dataset.theme, get(`zoom.${name}`)].join();
  const before = painted.get(element);
  painted.set(element, { plot, look, onClick });
  if (before?.plot === plot && before.look === look) return;
  const layout = structuredClone({ xaxis: {}, yaxis: {}, ...plot.layout, width, height });
  const isWhole = get(`zoom.${name}`) === WHOLE;
  if (isWhole) for (const axis in plot.spans) delete layout[axis].range;
  for (const [axis, range] of Object.entries(zoomOf(name)))
    layout[`${axis}axis`].range = range.map((it) => it / (plot.scales?.[axis] ?? 1));
  const traces = plot.data.map((trace) => drawable(trace, plot.across ?? "x"));
  if (plot.spans?.yaxis && !get(`zoom.${name}`))
    traces.push(...offTheChart(traces, plot.spans.yaxis, layout.yaxis));
  Plotly.react(element, traces.map(colored), colored(themed(layout)), CONFIG);
  if (!before) listen(element, name);
}

function listen(element, name) {
  resizes.observe(element);
  element.on("plotly_click", ({ points: [point] }) => {
    const { onClick } = painted.get(element);
    if (onClick) onClick(point);
    else if (typeof point.customdata === "string") go({ trial: point.customdata });
  });
  element.on("plotly_doubleclick", () => set({ [`zoom.${name}`]: null }));
  element.on("plotly_relayout", (change) => {
    const [zoom, { scales }] = [zoomOf(name), painted.get(element).plot];
    const dragged = AXES.filter((axis) =>
      Object.keys(change).some((key) => key.startsWith(`${axis}axis.range`)),
    );
    for (const axis of dragged)
      zoom[axis] = element.layout[`${axis}axis`].range.map((it) => it * (scales?.[axis] ?? 1));
    const numbers = AXES.flatMap((axis) => zoom[axis]?.map((it) => Number(it.toPrecision(9))) ?? ["", ""]);
    if (dragged.length) set({ [`zoom.${name}`]: numbers.join("_") });
  });
}

/** A mark at the edge for each point beyond it. */
function offTheChart(traces, [low, high], { range, type }) {
  if (!range) return [];
  const inset = (range[1] - range[0]) / 50;
  const [bottom, top] = [range[0] + inset, range[1] - inset].map((it) => (type === "log" ? 10 ** it : it));
  return traces.flatMap(({ x, y, customdata, marker, line }) => {
    const places = [...y.keys()].filter((it) => y[it] != null && (y[it] < low || y[it] > high));
    const each = (value) => places.map(value);
    const symbol = each((it) => (y[it] > high ? "arrow-up" : "arrow-down"));
    const marks = {
      name: "off the chart",
      mode: "markers",
      x: each((it) => x[it]),
      y: each((it) => (y[it] > high ? top : bottom)),
      customdata: each((it) => customdata?.[it]),
      hovertext: each((it) => tip(y[it].toPrecision(4), "off the chart")),
      hoverinfo: "text",
      marker: { symbol, size: 8, color: (marker ?? line).color ?? line.color },
    };
    return places.length ? [marks] : [];
  });
}

function axis({ title, ...settings }) {
  return {
    type: "linear",
    gridcolor: "grid",
    zeroline: false,
    automargin: true,
    exponentformat: "e",
    minexponent: settings.type === "log" ? 3 : 6,
    ticklabelstandoff: 6,
    ...(settings.type === "log" && { minorloglabels: "complete" }),
    ...(title && { title: { text: title.text ?? plain(title), standoff: 8, font: { size: 11 } } }),
    ...settings,
  };
}

function themed({ xaxis, yaxis, ...layout }) {
  const family = getComputedStyle(document.body).fontFamily;
  return {
    paper_bgcolor: "card",
    plot_bgcolor: "card",
    font: { family, size: 11, color: "muted" },
    margin: { l: 12, r: 12, t: 8, b: 12 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: {
      bgcolor: "card",
      bordercolor: "border-strong",
      font: { family, size: 12, color: "text" },
      align: "left",
    },
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...layout,
  };
}

/** Puts the theme's colours in place of their names. */
function colored(part) {
  if (Array.isArray(part) && part[0]?.constructor === Object) return part.map(colored);
  if (part?.constructor !== Object) return part;
  const entries = Object.entries(part).map(([key, it]) => [
    key,
    key.endsWith("color") ? color(it) : colored(it),
  ]);
  return Object.fromEntries(entries);
}

function drawable({ lines, ...trace }, across) {
  if (!lines) return trace;
  const column = (values) => lines.flatMap((line) => [...values(line), null]);
  const repeated = (key) => column((line) => line.y.map(() => line[key]));
  return {
    ...trace,
    x: column((line) => line[across]),
    y: column((line) => line.y),
    customdata: repeated("id"),
    text: repeated("text"),
    hovertext: repeated("hovertext"),
  };
}

// Plotly never hears of a finger, so a swipe scrolls the page. A tap still reaches it, as a click.
addEventListener("touchstart", (event) => event.target.closest(".plot") && event.stopPropagation(), true);
// Painting would end a drag.
addEventListener("pointerdown", ({ target }) => (isDragging = Boolean(target.closest(".plot"))), true);
for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  const release = () => {
    isDragging = false;
    redraw();
  };
  addEventListener(name, () => isDragging && setTimeout(release), true);
}
document.getElementById("plotly")?.addEventListener("load", redraw);

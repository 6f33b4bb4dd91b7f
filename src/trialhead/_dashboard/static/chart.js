// A chart that can be hovered, clicked and zoomed. A finger only taps it, so a swipe scrolls the page.
// A plot is as `_present/plots` describes it. It may also have `scales`: what one unit of each axis stands for.

import { h, memo, redraw } from "th/dom.js";
import { figureOf, tooltipOf } from "th/figure.js";
import { byteUnit, largest, smallest, timeUnit } from "th/format.js";
import { get, go, set } from "th/route.js";
import { legend } from "th/widgets.js";

const AXES = ["x", "y"];
const WHOLE = "all"; // In place of a zoom: also the values that would flatten the others.
const [REACH_PX, LEAST_DRAG_PX] = [24, 10];
const widths = new Map(); // By the name of each chart.
let pointed = null; // `{name, point, lines, id, x}`
let hasZoomed = false;
let drag = null; // `{name, from, to}`

/** A tooltip: a bold line, then others. */
export const tip = (...lines) => lines.filter(Boolean);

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

export const DASHED = { color: "muted", width: 1, dash: "dash" };
export const uprightRule = (x, line) => ({ x0: x, x1: x, line });
export const dashedRule = (y, ends) => ({ y0: y, y1: y, line: DASHED, ...ends });

/** Many lines as one trace, which draws far faster than a trace for each. */
export function joined(lines, style) {
  const column = (values) => lines.flatMap((line) => [...values(line), null]);
  return {
    mode: "lines",
    x: column(({ x }) => x),
    y: column(({ y }) => y),
    hovertext: column(({ x, describe }) => x.map((_, place) => describe(place))),
    customdata: column(({ x, id }) => x.map(() => id)),
    ...style,
  };
}

/** The plot with its y axis on a log scale, and its `spans` kept. */
export function withLogScale(plot) {
  const span = plot.spans?.yaxis;
  const values = plot.data.flatMap((trace) => trace.y ?? trace.lines.flatMap(({ y }) => y));
  const shown = span && values.filter((it) => it > 0 && it <= span[1]).map(Math.log10);
  const range = shown?.length ? [smallest(shown) - 0.1, largest(shown) + 0.1] : undefined;
  const layout = { ...plot.layout, yaxis: { ...plot.layout.yaxis, type: "log", range } };
  return { ...plot, layout, lacksValues: values.some((it) => it != null && it <= 0) };
}

/** The plot with its y axis kept to `span`, if there is one. */
export function withSpan(plot, span) {
  if (!span) return plot;
  const margin = 0.08 * (span[1] - span[0] || Math.abs(span[1]) || 1);
  const yaxis = { ...plot.layout.yaxis, range: [span[0] - margin, span[1] + margin] };
  return { ...plot, spans: { yaxis: span }, layout: { ...plot.layout, yaxis } };
}

/** The zoomed range of each axis that has one, in seconds, bytes and the like, so that it outlives a unit. */
export function zoomOf(name) {
  const numbers = (get(`zoom.${name}`) ?? "").split("_").map(parseFloat);
  const ranges = AXES.map((axis, place) => [axis, numbers.slice(2 * place, 2 * place + 2)]);
  return Object.fromEntries(ranges.filter(([, [low, high]]) => low < high && Number.isFinite(high - low)));
}

function zoomed(name, plot, width, height, zoom) {
  const whole = Object.keys(zoom === WHOLE ? (plot.spans ?? {}) : {}).map((axis) => [axis[0], null]);
  const ranges = Object.entries(zoomOf(name)).map(([axis, range]) => [
    axis,
    range.map((it) => it / (plot.scales?.[axis] ?? 1)),
  ]);
  return figureOf(plot, width, height, Object.fromEntries([...whole, ...ranges]));
}

/** The bar under the pointer, or else the nearest point within reach. */
function pointedAt({ traces, layout, area, x: axis }, [x, y]) {
  let [found, least] = [null, layout.hovermode === "x" ? Infinity : REACH_PX];
  for (const trace of traces.filter(({ hoverinfo }) => hoverinfo !== "skip")) {
    const at = trace.boxes?.findIndex(
      ([left, top, right, bottom]) => x >= left && x <= right && y >= top && y <= bottom,
    );
    if (at >= 0) [found, least] = [{ trace, at, point: [x, y] }, LEAST_DRAG_PX];
    trace.points.forEach((point, at) => {
      if (!point || point[0] < area.left || point[0] > area.right) return;
      const distance = Math.hypot(point[0] - x, layout.hovermode === "x" ? 0 : point[1] - y);
      if (distance <= least) [found, least] = [{ trace, at, point }, distance];
    });
  }
  const { trace, at, point } = found ?? {};
  return (
    found && { point, lines: tooltipOf(trace, at, axis.title), id: trace.customdata?.[at], x: trace.x[at] }
  );
}

/** By axis, the pixels that a drag spans. One that is nearly level or upright spans all of the other axis. */
function draggedOver({ layout }) {
  const spans = AXES.map((axis, place) => [axis, [drag.from[place], drag.to[place]].sort((a, b) => a - b)]);
  return Object.fromEntries(
    spans.filter(([axis, [from, to]]) => to - from >= LEAST_DRAG_PX && !layout[`${axis}axis`].fixedrange),
  );
}

function zoomTo(name, figure, spans, scales) {
  const { left, right, top, bottom } = figure.area;
  const shares = {
    x: spans.x?.map((it) => (it - left) / (right - left)),
    y: spans.y?.map((it) => (bottom - it) / (bottom - top)).reverse(),
  };
  const numbers = AXES.flatMap((axis) => {
    const [low, high] = figure[axis].range;
    const range = shares[axis]?.map((share) => (low + share * (high - low)) * (scales?.[axis] ?? 1));
    return (range ?? zoomOf(name)[axis])?.map((it) => Number(it.toPrecision(13))) ?? ["", ""];
  });
  set({ [`zoom.${name}`]: numbers.join("_") });
}

function handlersOf(name, plot, figure, onClick) {
  const { left, right, top, bottom } = figure.area;
  function placeOf({ currentTarget, clientX, clientY }) {
    const box = currentTarget.getBoundingClientRect();
    return [
      Math.max(left, Math.min(right, clientX - box.left)),
      Math.max(top, Math.min(bottom, clientY - box.top)),
    ];
  }
  function point(found) {
    const before = pointed;
    pointed = found && { name, ...found };
    if (String(before?.point) !== String(pointed?.point)) redraw();
  }
  return {
    onpointerdown(event) {
      if (event.pointerType === "touch" || event.button) return;
      event.currentTarget.setPointerCapture(event.pointerId);
      drag = { name, from: placeOf(event), to: placeOf(event) };
    },
    onpointermove(event) {
      if (!drag || !event.buttons)
        return point(event.pointerType !== "touch" && pointedAt(figure, placeOf(event)));
      [drag.to, pointed] = [placeOf(event), null];
      redraw();
    },
    onpointerleave: ({ pointerType }) => pointerType === "touch" || point(null),
    onpointerup() {
      const spans = drag ? draggedOver(figure) : {};
      [drag, hasZoomed] = [null, Boolean(spans.x || spans.y)];
      if (hasZoomed) zoomTo(name, figure, spans, plot.scales);
    },
    onclick(event) {
      if (hasZoomed) return; // A drag ends in a click too.
      const found = pointedAt(figure, placeOf(event));
      point(found);
      if (found && onClick) onClick(found);
      else if (found?.id) go({ trial: found.id });
    },
    ondblclick: () => set({ [`zoom.${name}`]: null }),
  };
}

function overlaysOf(name, figure, width) {
  const { left, right, top, bottom } = figure.area;
  const spans = drag?.name === name ? draggedOver(figure) : {};
  const [[x0, x1], [y0, y1]] = [spans.x ?? [left, right], spans.y ?? [top, bottom]];
  const [x, y] = pointed?.name === name ? pointed.point : [];
  return [
    (spans.x || spans.y) &&
      h(".dragged", { style: `left: ${x0}px; top: ${y0}px; width: ${x1 - x0}px; height: ${y1 - y0}px` }),
    x != null && h(".pointed", { style: `left: ${x}px; top: ${y}px` }),
    x != null &&
      h(
        ".tooltip",
        { style: `top: ${y}px; ${x < width / 2 ? `left: ${x + 12}` : `right: ${width - x + 12}`}px` },
        pointed.lines.map((line) => h("div", line)),
      ),
  ];
}

/**
 * `name` keeps its zoom apart in the link, and `plot` is undefined while it loads.
 * A click on a point whose `customdata` is a trial's id opens that trial, unless there is an `onClick`.
 */
export function chart(name, usualHeight, plot, onClick) {
  const [width, height] = [widths.get(name), plot?.layout?.height ?? usualHeight];
  const zoom = get(`zoom.${name}`);
  const figure = plot?.data && width > 0 && memo(`figure ${name}`, zoomed, name, plot, width, height, zoom);
  function drawn(element) {
    element.figure = figure;
    if (element.clientWidth === width) return;
    widths.set(name, element.clientWidth);
    redraw();
  }
  const rezoom = (text, to) => h("button.rezoom", { onclick: () => set({ [`zoom.${name}`]: to }) }, text);
  return [
    h(
      ".chart",
      { key: name, style: `height: ${height}px`, drawn },
      plot?.absent && h("p.empty", plot.absent),
      figure &&
        h(".plot", handlersOf(name, plot, figure, onClick), figure.svg, overlaysOf(name, figure, width)),
    ),
    figure && (zoom ? rezoom("Reset zoom", null) : plot.spans && rezoom("Show all", WHOLE)),
    plot?.legend?.length > 0 && legend(plot.legend),
    plot?.lacksValues && h("p.note", "A log scale can't show the values that are 0 or less."),
  ];
}

/** A chart of `make(...inputs)`, which is made again only when they change. The first is an answer. */
export function chartOf(name, height, make, ...inputs) {
  const plot =
    inputs[0] === undefined || inputs[0]?.absent ? inputs[0] : memo(`plot ${name}`, make, ...inputs);
  return chart(name, height, plot);
}

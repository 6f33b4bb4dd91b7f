// Parallel coordinates. Dragging along an axis writes that range into the filter.

import { h, memo, redraw } from "th/dom.js";
import { termsOf, withConditions } from "th/filter.js";
import { numberOf } from "th/format.js";
import { get, go, set } from "th/route.js";
import { longName } from "th/widgets.js";

const LEAST_DRAG = 0.015;
const BEST_BAND = 4;
const COLOURS = { failed: "failed", "no result": "series-5" };
let drag = null; // `{name, from, to}`

const upTo = (place) => `bottom: ${100 * place}%`;

function lines(scales, trials, bands, rows) {
  const kept = rows && new Set(rows.map(({ id }) => id));
  const opacity = Math.max(0.3, Math.min(0.85, 6 / Math.sqrt(kept?.size ?? trials.length)));
  const layerOf = (trial) =>
    kept?.has(trials[trial].id) === false ? -1 : COLOURS[bands[trial]] ? 2.5 : bands[trial];
  const paths = [...trials.keys()]
    .sort((a, b) => layerOf(a) - layerOf(b))
    .map((trial) => {
      const [{ id, label }, band, isLeftOut] = [trials[trial], bands[trial], layerOf(trial) < 0];
      const shade = band === BEST_BAND ? Math.max(opacity, 0.7) : opacity;
      const attributes = {
        d: `M${scales.map(({ places }, x) => `${x + 0.5} ${(1 - places[trial]).toFixed(4)}`).join("L")}`,
        "data-band": isLeftOut ? "out" : band,
        style: !isLeftOut && `stroke: var(--${COLOURS[band] ?? `band-${band}`}); opacity: ${shade}`,
        onclick: () => go({ trial: id }),
      };
      const said = [label, ...scales.map(({ name, textAt }) => `${name}: ${textAt(trial)}`)];
      return h("path", attributes, h("title", said.join("\n")));
    });
  return h(
    "svg.lines",
    { viewBox: `0 0 ${scales.length} 1`, preserveAspectRatio: "none", "aria-hidden": "true" },
    paths,
  );
}

/** What the filter keeps of an axis, as `[from, to]` places, and the bounds as `[place, text]`. */
function keptOn({ name, labels, placeOf, conditionsFor }) {
  const isDragged = drag?.name === name;
  const span = isDragged && [drag.from, drag.to].sort((a, b) => a - b);
  const filter = isDragged ? withConditions("", name, conditionsFor(...span)) : (get("filter") ?? "");
  const terms = termsOf(filter).filter(({ key, values }) => key === name && values);
  const bounds = terms.filter(({ operator }) => !labels && /[<>]/.test(operator));
  const at = (value) => placeOf(labels ? labels.indexOf(value) : numberOf(value));
  const limit = (side) =>
    bounds.filter(({ operator }) => operator[0] === side).map(({ values }) => at(values[0]));
  const points = terms
    .flatMap(({ operator, values }) => (operator[0] === "=" ? values : []))
    .filter((value) => !labels || labels.includes(value))
    .map((value) => [at(value) - 0.02, at(value) + 0.02]);
  return {
    spans: span
      ? [span]
      : bounds.length
        ? [[Math.max(0, ...limit(">")), Math.min(1, ...limit("<"))]]
        : points,
    bounds: bounds.map(({ operator, values }) => [at(values[0]), operator, values[0]]),
  };
}

function axisOf(scale) {
  const { name, ticks, conditionsFor } = scale;
  function placeOf({ currentTarget, clientY }) {
    const { bottom, height } = currentTarget.parentNode.getBoundingClientRect();
    return Math.max(0, Math.min(1, (bottom - clientY) / height));
  }
  const handlers = {
    onpointerdown(event) {
      if (event.pointerType === "touch" || event.button) return; // A finger scrolls.
      event.preventDefault();
      event.currentTarget.setPointerCapture(event.pointerId);
      drag = { name, from: placeOf(event), to: placeOf(event) };
    },
    onpointermove(event) {
      if (!drag) return;
      drag.to = placeOf(event);
      redraw();
    },
    onlostpointercapture() {
      if (!drag) return;
      const [from, to] = [drag.from, drag.to].sort((a, b) => a - b);
      drag = null;
      set({
        filter: withConditions(
          get("filter") ?? "",
          name,
          to - from < LEAST_DRAG ? [] : conditionsFor(from, to),
        ),
      });
    },
  };
  const { spans, bounds } = keptOn(scale);
  return h(
    ".axis",
    { key: name, "data-axis": name },
    h("h3", longName(name)),
    ticks.map(([place, text]) => h("span.tick", { style: upTo(place) }, text)),
    spans.map(([from, to]) => h(".range", { style: `${upTo(from)}; height: ${100 * (to - from)}%` })),
    bounds.map(([place, operator, value]) =>
      h(
        "span.bound",
        { style: upTo(place), "data-side": operator[0] },
        `${{ ">=": "≥", "<=": "≤" }[operator] ?? operator} ${value}`,
      ),
    ),
    h(".grip", handlers),
  );
}

/** `rows` are the trials that the filter keeps, if there is one. */
export function parallelCoordinates(scales, trials, bands, rows) {
  const drawn = memo("lines", lines, scales, trials, bands, rows);
  const frame = h(".frame", { style: `--axes: ${scales.length}` }, drawn, scales.map(axisOf));
  return h(".parallel", { "data-pane": "axes" }, frame);
}

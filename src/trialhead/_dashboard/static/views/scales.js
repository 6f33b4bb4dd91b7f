// Where a parameter's values fall on an axis, from 0 at the bottom to 1 at the top.

import { exact, largest, short, smallest } from "th/format.js";
import { everyNth, linearTicks, logTicks, tickText } from "th/ticks.js";

const MAX_TICKS = 8;
const LEAST_TICK_GAP = 0.06;
const GAP_BELOW = 0.12; // Under the values, for the trials that have none.

function ticksOf({ ticks, log }, distinct, [low, high]) {
  if (ticks) return everyNth(distinct, MAX_TICKS).map((code) => [code, ticks[code]]);
  if (distinct.length <= 6 || low === high) return distinct.map((value) => [value, short(value, distinct)]);
  const values = log
    ? logTicks(low, high, 5)
    : linearTicks(low, high, 5, distinct.every(Number.isInteger) ? 1 : 0);
  return values.map((value) => [value, tickText(value)]);
}

function spacedOut(ticks) {
  const kept = [];
  for (const tick of ticks) if (!kept.length || tick[0] - kept.at(-1)[0] >= LEAST_TICK_GAP) kept.push(tick);
  return kept;
}

/**
 * `places` has each trial's, and `ticks` are `[place, text]`. `none` is what to call a missing value.
 * `conditionsFor` gives those of a filter that keeps the values between two places.
 */
export function scaleOf(axis, none) {
  const { name, labels, log, values } = axis;
  const present = [...new Set(values)].filter((value) => value != null).sort((a, b) => a - b);
  const range = axis.range ?? [smallest(present), largest(present)];
  const [warp, unwarp] = log ? [Math.log10, (it) => 10 ** it] : [Number, Number];
  const [low, high] = range.map(warp);
  const floor = values.includes(null) ? GAP_BELOW : 0;
  const share = (value) =>
    high > low ? Math.max(0, Math.min(1, (warp(value) - low) / (high - low) || 0)) : 0.5;
  const placeOf = (value) => (value == null ? 0 : floor + (1 - floor) * share(value));
  const inRange = present.filter((value) => value >= range[0] && value <= range[1]);
  const ticks = ticksOf(axis, inRange, range).map(([value, text]) => [placeOf(value), text]);

  /** With as few digits as a screen tells apart. */
  function boundAt(place, whole) {
    const value = unwarp(low + ((high - low) * (place - floor)) / (1 - floor));
    if (present.every(Number.isInteger)) return whole(value);
    const rounded = Array.from({ length: 16 }, (_, it) => Number(value.toPrecision(it + 2)));
    return exact(rounded.find((it) => Math.abs(warp(it) - warp(value)) <= (high - low) / 200) ?? value);
  }

  function conditionsFor(from, to) {
    const within = present.filter((value) => placeOf(value) >= from && placeOf(value) <= to);
    if (labels) return within.length ? [["=", within.map((code) => labels[code]).join("|")]] : [];
    if (high <= low || to < floor) return [];
    const bounds = [
      from > floor && [">=", boundAt(from, Math.ceil)],
      to < 1 && ["<=", boundAt(to, Math.floor)],
    ];
    return bounds.filter(Boolean);
  }

  return {
    name,
    labels,
    placeOf,
    conditionsFor,
    places: values.map(placeOf),
    ticks: [...(floor ? [[0, none]] : []), ...spacedOut(ticks)],
    textAt: (trial) =>
      values[trial] == null ? none : labels ? labels[values[trial]] : short(values[trial], present),
  };
}

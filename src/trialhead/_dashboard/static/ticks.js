// Round values to mark an axis with.

import { exact } from "th/format.js";

/** About `count` within a range, at least `leastStep` apart. */
export function linearTicks(low, high, count, leastStep = 0) {
  const rough = Math.max(leastStep, (high - low) / count);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => 1.25 * factor * power >= rough);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.min(2 * count, Math.floor(high / step + 1e-9) - first + 1);
  return Array.from({ length }, (_, it) => (first + it) * step);
}

export function logTicks(low, high, count) {
  if (high < 8 * low) return linearTicks(low, high, count);
  const [from, to] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const factors = 3 * Math.log10(high / low) <= 1.5 * count ? [1, 2, 5] : [1];
  const values = Array.from({ length: to - from + 1 }, (_, it) =>
    factors.map((factor) => factor * 10 ** (from + it)),
  );
  return everyNth(
    values.flat().filter((value) => value >= low && value <= high),
    1.5 * count,
  );
}

/** At most `count`, evenly spaced. */
export const everyNth = (values, count) =>
  values.filter((_, it) => it % Math.ceil(values.length / count) === 0);

export function tickText(value) {
  const round = Number(value.toPrecision(13));
  return Math.abs(round) >= 1e6 ? round.toExponential().replace("+", "") : exact(round);
}

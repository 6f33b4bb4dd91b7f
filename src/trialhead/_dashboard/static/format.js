// Values and numbers as people read them.
// A value from a run is a cell: a number, or else its literal, such as `"adam"`, `True` or `1.0`.

const DIGITS = 4;
const TYPED_DIGITS = 7; // A number this short was probably typed, and is never rounded.
const NUMERAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

/** NaN if it is none. */
export const numberOf = (cell) => (typeof cell === "number" ? cell : NUMERAL.test(cell) ? Number(cell) : NaN);

/** Null if it is none. */
export function textOf(cell) {
  try {
    return cell[0] === '"' ? JSON.parse(cell) : null;
  } catch {
    return null;
  }
}

/** With every digit, so that it can be pasted. */
export function exact(cell) {
  if (typeof cell !== "number") return cell ?? "";
  return cell && Math.abs(cell) < 1e-4 ? cell.toExponential() : String(cell);
}

/** Rounded, but never to a whole number, nor so far that it looks like one of the sorted `others`. */
export function short(cell, others = []) {
  if (typeof cell !== "number" || Number(cell.toPrecision(TYPED_DIGITS)) === cell) return exact(cell);
  const place = placeIn(others, cell);
  const neighbours = [others[place - 1], others[place + (others[place] === cell)]].filter((it) => it != null);
  for (let digits = DIGITS; digits < 17 && !Number.isInteger(cell); digits++) {
    const text = Math.abs(cell) < 1e-4 ? cell.toExponential(digits - 1) : cell.toPrecision(digits);
    const isAlike = (other) => Number(other.toPrecision(digits)) === Number(text);
    if (!Number.isInteger(Number(text)) && !neighbours.some(isAlike)) return text;
  }
  return exact(cell);
}

function placeIn(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = sorted[middle] < value ? [middle + 1, high] : [low, middle];
  }
  return low;
}

/** The distinct numbers among some cells, as `short` takes them. */
export const sortedNumbers = (cells) =>
  Float64Array.from(new Set(cells.map(numberOf).filter((it) => !Number.isNaN(it)))).sort();

export const count = (value) => value.toLocaleString("en-US");
export const countOf = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const someOf = (some, all, noun) => (some < all ? `${count(some)} of ` : "") + countOf(all, noun);
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);
export const capital = (text) => text[0].toUpperCase() + text.slice(1);

export function byteUnit(size) {
  const units = Object.entries({ TB: 1e12, GB: 1e9, MB: 1e6, kB: 1e3 });
  return units.find(([, scale]) => size >= scale) ?? ["B", 1];
}

export function bytes(size) {
  if (size == null) return "";
  const [unit, scale] = byteUnit(size);
  return `${Number((size / scale).toPrecision(3))} ${unit}`;
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours) return `${hours} h ${minutes} min`;
  return minutes ? `${minutes} min ${whole % 60} s` : `${whole} s`;
}

export function timeUnit(seconds) {
  return seconds > 3 * 3600 ? ["h", 3600] : seconds > 600 ? ["min", 60] : ["s", 1];
}

export function moment(epochSeconds) {
  const style = { dateStyle: "medium", timeStyle: "short" };
  return epochSeconds == null ? "" : new Date(epochSeconds * 1000).toLocaleString(undefined, style);
}

export const largest = (values) => values.reduce((most, value) => (value > most ? value : most), -Infinity);
export const smallest = (values) => -largest(values.map((value) => -value));
export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

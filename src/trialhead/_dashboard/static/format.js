// Numbers as people read them.

export function number(value) {
  if (typeof value !== "number") return value ?? "";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e15) return size < 1e4 ? String(value) : count(value);
  if (size < 1e-3 || size >= 1e9)
    return value
      .toExponential(2)
      .replace(/\.?0+e/, "e")
      .replace("e+", "e");
  return size >= 1e4 ? count(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export const count = (value) => value.toLocaleString("en-US");
export const countOf = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

export function byteUnit(size) {
  const units = [
    ["TB", 1e12],
    ["GB", 1e9],
    ["MB", 1e6],
    ["kB", 1e3],
  ];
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
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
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

export const clipped = (text, width) => (text.length > width ? `…${text.slice(1 - width)}` : text);
export const largest = (values) => values.reduce((most, value) => (value > most ? value : most), -Infinity);
export const smallest = (values) => -largest(values.map((value) => -value));

// Tables as CSV, with exact numbers. Users' text stays text in a spreadsheet.

import { exact, numberOf, textOf } from "th/format.js";

// What a spreadsheet would take for a formula, a number, a date or a truth value.
const NOT_READ_AS_TEXT = /^\s*([=+\-@＝＋－＠'\t\r\d.$(]|(true|false)\s*$)/i;

function field(text) {
  const safe = NOT_READ_AS_TEXT.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

/** A column with a `group` holds cells. In any other, a string is plain text. */
export function csvOf(columns, rows) {
  function written(column, row) {
    const value = (column.exported ?? column.value)(row);
    if (typeof value !== "string") return exact(value);
    if (!column.group) return field(value);
    const isPlain = !Number.isNaN(numberOf(value)) || /^(True|False|None|nan|inf)$/.test(value);
    return isPlain ? value : field(textOf(value) ?? value);
  }
  const head = columns.map((it) => field(it.group === "config" ? it.key : (it.heading ?? it.title)));
  const lines = [head, ...rows.map((row) => columns.map((column) => written(column, row)))];
  return lines.map((line) => `${line.join(",")}\r\n`).join("");
}

export function downloadCsv(name, columns, rows) {
  // Without the byte order mark, Excel takes it for another encoding.
  const href = URL.createObjectURL(new Blob(["\ufeff", csvOf(columns, rows)], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: `${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

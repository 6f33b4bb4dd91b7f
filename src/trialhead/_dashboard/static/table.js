// A table to filter, sort and export. It draws only the rows in sight, however many there are.

import { downloadCsv } from "th/csv.js";
import { h, memo, redraw } from "th/dom.js";
import { select } from "th/filter.js";
import { exact, numberOf, short, someOf, sortedNumbers } from "th/format.js";
import { get, getAll, set, toggled } from "th/route.js";
import { card, csvButton, hintsOf, longName, searchBox } from "th/widgets.js";

const [ROW_PX, DIGIT_PX, PADDING_PX] = [34, 8.4, 20];
const SPARE_ROWS = 8;
const STEPS = { ArrowDown: 1, ArrowUp: -1, PageDown: 20, PageUp: -20, End: Infinity, Home: -Infinity };
const collator = new Intl.Collator(undefined, { numeric: true });
let [focusedId, wantedId] = [null, null];

/** Numbers, then text such as "nan", then blanks, in either direction. */
function sorted(rows, columns, sort) {
  const direction = sort.startsWith("-") ? -1 : 1;
  const column = columns.find(({ key }) => key === sort.replace(/^-/, "")) ?? columns[0];
  const keyed = rows.map((row) => {
    const value = (column.rank ?? column.value)(row);
    const number = numberOf(value);
    return [Number.isNaN(number) ? (value == null || value === "" ? 2 : 1) : 0, number, value ?? "", row];
  });
  keyed.sort((a, b) => a[0] - b[0] || direction * (a[0] ? collator.compare(a[2], b[2]) : a[1] - b[1]));
  return keyed.map((it) => it[3]);
}

/** The rows that meet the filter in the link's `parameter`, and hints if some term matches nothing. */
export const filtered = (parameter, model) =>
  memo(parameter, (text) => select(text, model.rows, model), get(parameter) ?? "", model);

/**
 * `model` is `{rows, columns, states, wordsOf}`, and each row has an `id`.
 * A column is `{key, title, width, value(row)}`, and may have `render`, `rank` and `exported`, which take a row
 * too, `numeric`, `grows`, `heading` for the CSV, and a `group` if its values are cells.
 * `pick` is `{parameter, valueOf(row)}`, for a box on each row. The link's parameters begin with `prefix`.
 */
export function tableCard(title, model, { noun, prefix, example, file, note, tools, above, ...options }) {
  const sort = get(`${prefix}sort`) ?? options.sort;
  const found = filtered(`${prefix}filter`, model);
  const rows = memo(`${prefix}sort`, sorted, found.rows, model.columns, sort);
  return card(
    title,
    {
      note: [someOf(rows.length, model.rows.length, noun), note].filter(Boolean).join(". "),
      tools: [
        tools,
        searchBox(`Filter ${noun}s`, `${prefix}filter`, { example }),
        csvButton(() => downloadCsv(file, model.columns, rows)),
      ],
    },
    hintsOf(found, model.rows.length > 0 && noun),
    above,
    grid(model, rows, { ...options, prefix, sort, title }),
  );
}

function headRow(columns, { sort, prefix, pick }) {
  return h(
    ".row.head",
    { role: "row" },
    pick && h(".cell", { role: "columnheader", "aria-label": "Compare" }),
    columns.map(({ key, title, numeric, group }) => {
      const order = sort === key ? "ascending" : sort === `-${key}` && "descending";
      const onclick = ({ target }) => {
        target.closest(".grid").scrollTop = 0;
        set({ [`${prefix}sort`]: sort === key ? `-${key}` : key });
      };
      return h(
        numeric ? ".cell.numeric" : ".cell",
        { key, role: "columnheader", "aria-sort": order, "data-group": group },
        h("button", { title, onclick }, longName(title)),
      );
    }),
  );
}

function bodyRow(model, row, place, { onOpen, isMarked, pick }) {
  const cells = model.columns.map((column) => {
    const value = column.value(row);
    const others = () =>
      memo(`numbers ${column.key}`, () => sortedNumbers(model.rows.map(column.value)), model);
    const content =
      column.render?.(row) ?? (typeof value === "number" ? short(value, others()) : longName(value));
    // A number that is cut short would read as another, so its column grows.
    if (column.numeric && typeof content === "string")
      column.width = Math.max(column.width, Math.ceil(PADDING_PX + DIGIT_PX * content.length));
    const attributes = { key: column.key, role: "cell", title: exact(value) || null };
    return h(column.numeric ? ".cell.numeric" : ".cell", attributes, content);
  });
  const picked = pick && getAll(pick.parameter);
  const box = () =>
    h("input", {
      type: "checkbox",
      "aria-label": `Compare ${row.label}`,
      checked: picked.includes(pick.valueOf(row)),
      onchange: () => set({ [pick.parameter]: toggled(picked, pick.valueOf(row)) }),
    });
  const attributes = {
    key: row.id,
    role: "row",
    "aria-rowindex": place + 2,
    "data-marked": isMarked?.(row),
    style: `top: ${place * ROW_PX}px`,
    onclick: ({ target }) => target.closest("a, label") || String(getSelection()) || onOpen(row),
    onfocusin() {
      focusedId = row.id;
      redraw();
    },
    drawn: row.id === wantedId && focusRow,
  };
  return h(".row", attributes, pick && h("label.cell", { role: "cell" }, box()), cells);
}

function focusRow(element) {
  wantedId = null;
  element.querySelector("a").focus();
}

function grid(model, rows, options) {
  const { columns } = model;
  const scrolled = () => document.querySelector(".grid")?.scrollTop ?? 0;
  const [top, inSight] = [scrolled(), Math.ceil(innerHeight / ROW_PX)];
  const first = Math.max(0, Math.min(Math.floor(top / ROW_PX), rows.length - inSight) - SPARE_ROWS);
  // The rows around the focus are there wherever the table is scrolled to, so that Tab reaches each in turn.
  const focused = focusedId == null ? -1 : rows.findIndex(({ id }) => id === focusedId);
  const places = new Set(Array.from({ length: inSight + 2 * SPARE_ROWS }, (_, it) => first + it));
  if (focused >= 0) [-1, 0, 1].forEach((step) => places.add(focused + step));

  function onkeydown(event) {
    if (!STEPS[event.key] || focused < 0) return;
    event.preventDefault();
    focusedId = wantedId = rows[Math.max(0, Math.min(rows.length - 1, focused + STEPS[event.key]))].id;
    redraw();
  }

  const body = [...places]
    .sort((a, b) => a - b)
    .map((place) => rows[place] && bodyRow(model, rows[place], place, options));
  const widths = columns.map(({ width, grows = 1 }) => `minmax(${width}px, ${grows}fr)`);
  const least = columns.reduce((total, { width }) => total + width, options.pick ? 30 : 0);
  return h(
    ".grid",
    {
      role: "table",
      "aria-label": options.title,
      "aria-rowcount": rows.length + 1,
      "data-pane": "table",
      style: `--columns: ${options.pick ? "30px" : ""} ${widths.join(" ")}; --width: ${least}px`,
      onscroll: redraw,
      drawn: () => scrolled() !== top && redraw(),
    },
    headRow(columns, options),
    h(".body", { role: "rowgroup", style: `height: ${rows.length * ROW_PX}px`, onkeydown }, body),
  );
}

/** A width that fits the longest of some texts, within limits. */
export const widthFor = (texts, least, most) =>
  Math.min(
    most,
    texts.reduce((width, text) => Math.max(width, 28 + 7.2 * text.length), least),
  );

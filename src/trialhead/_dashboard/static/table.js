// A sortable table that draws only the rows in sight, however many there are.

import { fill, h, onChange } from "th/dom.js";
import { number } from "th/format.js";

const ROW_PX = 34;
const SPARE_ROWS = 8;
const collator = new Intl.Collator(undefined, { numeric: true });

/** Numbers, then text such as "nan", then blanks, in either direction. */
function comparer(direction) {
  const kind = (value) => (typeof value === "number" ? 0 : value == null || value === "" ? 2 : 1);
  return ([a], [b]) =>
    kind(a) - kind(b) || direction * (kind(a) ? collator.compare(a ?? "", b ?? "") : a - b);
}

/**
 * A column is `{key, title, width, value(row), render?(row), numeric?, group?}`.
 * `sort` is `{key, direction}`. `onOpen` gets the row that was clicked.
 */
export function sortableTable({ sort, onOpen, isMarked = () => false }) {
  let [columns, given, rows] = [[], [], []];
  const [head, body] = [h(".row.head", { role: "row" }), h(".body", { role: "rowgroup" })];
  const element = h(".grid", { role: "table", tabindex: 0, onscroll: () => drawRows() }, head, body);

  function sortBy(key) {
    sort = { key, direction: sort.key === key ? -sort.direction : 1 };
    element.scrollTop = 0;
    element.show(columns, given);
    head.querySelector("[aria-sort] button")?.focus({ preventScroll: true });
  }

  const drawHead = onChange(() => {
    fill(
      head,
      columns.map(({ key, title, numeric, group }) => {
        const order = sort.key === key && (sort.direction > 0 ? "ascending" : "descending");
        const button = h("button", { title, onclick: () => sortBy(key) }, h("span", title));
        return h(
          numeric ? ".cell.numeric" : ".cell",
          { role: "columnheader", "aria-sort": order, "data-group": group },
          button,
        );
      }),
    );
    const widths = columns.map(({ width, grows }) => `minmax(${width}px, ${grows ?? 1}fr)`);
    element.style.setProperty("--columns", widths.join(" "));
    element.style.setProperty("--width", `${columns.reduce((sum, { width }) => sum + width, 0)}px`);
  });

  function cell(column, row) {
    const value = column.value(row);
    const content = column.render ? column.render(row) : number(value);
    return h(column.numeric ? ".cell.numeric" : ".cell", { role: "cell", title: value }, content);
  }

  const drawWindow = onChange((first, visible) => {
    body.style.paddingTop = `${first * ROW_PX}px`;
    fill(
      body,
      visible.map((row) => {
        const onclick = (event) => event.target.closest("a") || String(getSelection()) || onOpen(row);
        return h(
          isMarked(row) ? ".row.marked" : ".row",
          { role: "row", onclick },
          columns.map((it) => cell(it, row)),
        );
      }),
    );
  });

  function drawRows() {
    body.style.height = `${rows.length * ROW_PX}px`;
    const first = Math.max(0, Math.floor(element.scrollTop / ROW_PX) - SPARE_ROWS);
    const visible = rows.slice(first, first + Math.ceil(innerHeight / ROW_PX) + 2 * SPARE_ROWS);
    drawWindow(first, visible, columns, visible.map(isMarked));
  }

  element.show = (newColumns, newRows) => {
    [columns, given] = [newColumns, newRows];
    const { value } = columns.find(({ key }) => key === sort.key) ?? columns[0];
    rows = given
      .map((row) => [value(row), row])
      .sort(comparer(sort.direction))
      .map(([, row]) => row);
    element.setAttribute("aria-rowcount", rows.length);
    drawHead(columns, sort);
    drawRows();
  };
  return element;
}

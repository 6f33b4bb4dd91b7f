// Every trial, to filter, sort, export and pick for a comparison.

import { h, memo } from "th/dom.js";
import { bytes, capital, countOf, duration, exact, numberOf, short } from "th/format.js";
import { icon } from "th/icons.js";
import { get, go, set } from "th/route.js";
import { tableCard, widthFor } from "th/table.js";
import { compareButton, pickOf } from "th/views/compare.js";
import { STATES, aside, badge, trialLink } from "th/widgets.js";

const MAX_COLUMNS = 100; // Of parameters, and again of metrics.
const MEASURED_ROWS = 200;

/** The server sends only the rows that have changed. */
function merge(known, changes) {
  if (changes.whole) return changes;
  if (!changes.rows.length) return Object.assign(known, { revision: changes.revision });
  return {
    ...changes,
    rows: [...new Map([...known.rows, ...changes.rows].map((row) => [row.id, row])).values()],
  };
}

/** One for each name that any row has in that group of cells. */
export function valueColumns(group, rows) {
  const names = new Set();
  for (const row of rows) for (const name in row[group]) names.add(name);
  return [...names].map((name) => {
    const value = (row) => (Object.hasOwn(row[group], name) ? row[group][name] : null);
    const some = rows.slice(0, MEASURED_ROWS).map(value);
    const numeric = some.every((it) => it == null || !Number.isNaN(numberOf(it)) || /^-?(nan|inf)$/.test(it));
    const width = widthFor([`${name} ↑`, ...some.map((it) => short(it))], 100, 260);
    return { key: `${group}/${name}`, title: name, group, numeric, width, value };
  });
}

function measure(key, title, width, format, heading) {
  return {
    key,
    title,
    width,
    heading,
    numeric: true,
    value: (row) => row[key],
    render: (row) => format(row[key]),
  };
}

function wordsOf(row) {
  const config = Object.entries(row.config).map(([key, cell]) => `${key}=${exact(cell)}`);
  return (row.words ??= [row.id, row.label, row.why, ...config].join(" "));
}

/** `front` has ids, joined by spaces. */
function modelOf(answer, ownMetrics, front) {
  const onFront = new Set(front.split(" "));
  const rows = answer.rows.filter(({ state }) => state !== "cancelled").sort((a, b) => a.index - b.index);
  const [config, metrics] = [valueColumns("config", rows), valueColumns("metrics", rows)];
  const isOwn = ({ title }) => JSON.parse(ownMetrics).includes(title);
  const columns = [
    {
      key: "trial",
      title: "Trial",
      width: widthFor(
        rows.map(({ label }) => label),
        116,
        340,
      ),
      value: (row) => row.label,
      rank: (row) => row.index,
      render: (row) => trialLink(row),
    },
    {
      key: "state",
      title: "State",
      width: 112,
      value: (row) => row.state,
      render: (row) => badge(row.state),
    },
    ...(front
      ? [
          {
            key: "front",
            title: "Front",
            width: 64,
            value: (row) => (onFront.has(row.id) ? "yes" : "no"),
            render: (row) => (onFront.has(row.id) ? "yes" : ""),
          },
        ]
      : []),
    ...["parent", "confirms"]
      .filter((key) => rows.some((row) => row[key]))
      .map((key) => ({ key, title: capital(key), width: 124, value: (row) => row[key] })),
    ...metrics.filter(isOwn),
    ...config.slice(0, MAX_COLUMNS),
    ...metrics.filter((column) => !isOwn(column)).slice(0, MAX_COLUMNS),
    measure("iterations", "Iter", 64, exact, "Iterations"),
    measure("seconds", "Time", 104, duration, "Seconds"),
    measure("peak", "Memory", 88, bytes, "Peak bytes"),
    {
      key: "why",
      title: "Why it ended",
      width: 180,
      grows: 4,
      value: (row) => row.why,
      render: (row) => aside(row.why),
    },
  ];
  const isCut = Math.max(config.length, metrics.length) > MAX_COLUMNS || rows.some((row) => row.left_out);
  return { rows, columns, states: STATES, wordsOf, isCut };
}

/** The trials as a table and a filter take them. Undefined while they load. */
export function trialsModel(page) {
  const answer = page.ask("trials", {}, { merge });
  const { objectives, front } = page.head;
  return (
    answer?.rows &&
    memo("trials", modelOf, answer, JSON.stringify(objectives.map((it) => it.metric)), front.join(" "))
  );
}

function only(model, ids) {
  const wanted = new Set(ids);
  return { ...model, rows: model.rows.filter(({ id }) => wanted.has(id)) };
}

function exampleOf({ rows, columns }) {
  const column = columns.find(
    ({ group, numeric, title }) => group === "config" && numeric && title.length < 14,
  );
  const value = column && rows.map(column.value).find((it) => it != null);
  return `${value ? `${column.title}>${Number(numberOf(value).toPrecision(1))} ` : ""}failed`;
}

export default {
  name: "trials",
  title: "Trials",
  applies: ({ head }) => head.kind === "tune",
  describe(page) {
    const {
      objectives: [objective],
      best,
      front,
      name,
    } = page.head;
    const all = trialsModel(page);
    const ids = get("finding") && page.ask("findings", { key: get("finding") })?.ids;
    if (!all) return null;
    const clear = h(
      "button.toggle",
      { "aria-pressed": "true", onclick: () => set({ finding: null }) },
      "Of one finding",
      icon("close"),
    );
    const table = tableCard("Trials", ids ? memo("of a finding", only, all, ids) : all, {
      noun: "trial",
      prefix: "",
      file: `${name}-trials`,
      example: memo("example", exampleOf, all),
      note:
        all.isCut &&
        `Only ${countOf(MAX_COLUMNS, "column")} each of parameters and metrics. A trial's details have more`,
      tools: [ids && clear, compareButton()],
      sort: objective ? `${objective.mode === "max" ? "-" : ""}metrics/${objective.metric}` : "trial",
      pick: { parameter: "trials", valueOf: (row) => pickOf(page.run, row.id) },
      onOpen: (row) => go({ trial: row.id }),
      isMarked: (row) => row.id === best?.id || front.includes(row.id),
    });
    return h(".view.fills", table);
  },
};

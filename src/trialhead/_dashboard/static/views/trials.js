// Every trial, sortable by any column. The server sends only the rows that have changed.

import { h } from "th/dom.js";
import { bytes, count, countOf, duration } from "th/format.js";
import { openTrial } from "th/route.js";
import { report } from "th/source.js";
import { sortableTable } from "th/table.js";
import { STATES, badge, card, picker, searchBox, trialLink } from "th/widgets.js";

const MAX_COLUMNS = 24;

function valueColumns(group, kinds) {
  return [...kinds].slice(0, MAX_COLUMNS).map(([name, numeric]) => ({
    key: `${group}/${name}`,
    title: name,
    group,
    numeric,
    width: Math.min(220, Math.max(96, 42 + 6.5 * name.length)),
    value: (row) => (Object.hasOwn(row[group], name) ? row[group][name] : null),
  }));
}

function columnsOf(kinds, objective) {
  const metrics = valueColumns("metrics", kinds.metrics);
  const isOwn = ({ title }) => title === objective?.metric;
  return [
    { key: "index", title: "Trial", width: 124, value: (row) => row.index, render: trialLink },
    {
      key: "state",
      title: "State",
      width: 100,
      value: (row) => row.state,
      render: (row) => badge(row.state),
    },
    ...metrics.filter(isOwn),
    ...valueColumns("config", kinds.config),
    ...metrics.filter((column) => !isOwn(column)),
    { key: "iterations", title: "Iter", width: 64, numeric: true, value: (row) => row.iterations },
    {
      key: "seconds",
      title: "Time",
      width: 104,
      numeric: true,
      value: (row) => row.seconds,
      render: (row) => duration(row.seconds),
    },
    {
      key: "peak",
      title: "Memory",
      width: 84,
      numeric: true,
      value: (row) => row.peak,
      render: (row) => bytes(row.peak),
    },
    {
      key: "why",
      title: "Why it ended",
      width: 180,
      grows: 4,
      value: (row) => row.why,
      render: (row) => h("span.aside", row.why),
    },
  ];
}

function textOf(row) {
  row.text ??= [row.id, row.label, row.why, ...Object.entries(row.config).map((pair) => pair.join("="))]
    .join(" ")
    .toLowerCase();
  return row.text;
}

export default {
  name: "trials",
  title: "Trials",
  applies: (head) => head.kind === "tune",
  create(page) {
    const [rows, kinds] = [new Map(), { config: new Map(), metrics: new Map() }];
    let [since, head, table] = [{}, null, null];
    const [search, state] = [searchBox("Filter by name, config or reason", show), picker("State", show)];
    const element = card("Trials", { tools: [search, state] });

    function absorb({ epoch, revision, whole, rows: changed }) {
      if (whole) [rows, kinds.config, kinds.metrics].forEach((known) => known.clear());
      for (const row of changed) {
        if (row.state === "cancelled") rows.delete(row.id);
        else rows.set(row.id, row);
        for (const [group, known] of Object.entries(kinds)) {
          for (const name in row[group])
            known.set(name, known.get(name) || typeof row[group][name] === "number");
        }
      }
      since = report ? {} : { epoch, revision };
      return whole || changed.length > 0;
    }

    function show() {
      const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
      const matches = (row) =>
        (!state.value || row.state === state.value) && words.every((it) => textOf(row).includes(it));
      const shown = [...rows.values()].filter(matches);
      table?.show(columnsOf(kinds, head.objective), shown);
      element.say(
        (shown.length < rows.size ? `${count(shown.length)} of ` : "") + countOf(rows.size, "trial"),
      );
    }

    return {
      element: h(".view.fills", element),
      async update(latest) {
        head = latest;
        const { objective } = head;
        const sort = objective
          ? { key: `metrics/${objective.metric}`, direction: objective.mode === "max" ? -1 : 1 }
          : { key: "index", direction: 1 };
        table ??= element.appendChild(
          sortableTable({
            sort,
            onOpen: (row) => openTrial(row.id),
            isMarked: (row) => row.id === head.best?.id,
          }),
        );
        state.offer([["", "Every state"], ...STATES]);
        if (absorb(await page.ask("trials", since))) show();
      },
    };
  },
};

// Every checkpoint that the run saved, and what became of it.

import { h, region } from "th/dom.js";
import { bytes, count, countOf, duration } from "th/format.js";
import { sortableTable } from "th/table.js";
import { badge, card, empty, picker, searchBox, tile, trialLink } from "th/widgets.js";

const MEANINGS = {
  present: "",
  deleted: "by trialhead, under a rule",
  missing: "removed by something else",
  damaged: "changed by something else",
};
const ORDER = ["missing", "damaged", "present", "deleted"];
const nameOf = (row) => row.path.split("/").at(-1);

function columnsOf(metric, isSweep) {
  return [
    isSweep && {
      key: "trial",
      title: "Trial",
      width: 124,
      value: (row) => row.trial.label,
      render: (row) => trialLink(row.trial),
    },
    {
      key: "path",
      title: "Checkpoint",
      width: isSweep ? 160 : 290,
      value: (row) => row.path,
      render: (row) => h("code", nameOf(row)),
    },
    {
      key: "state",
      title: "State",
      width: 100,
      value: (row) => `${ORDER.indexOf(row.state)} ${row.state}`,
      render: (row) => badge(row.state),
    },
    { key: "iteration", title: "Iter", width: 60, numeric: true, value: (row) => row.iteration },
    metric && { key: "value", title: metric, width: 100, numeric: true, value: (row) => row.value },
    {
      key: "size",
      title: "Size",
      width: 80,
      numeric: true,
      value: (row) => row.size,
      render: (row) => bytes(row.size),
    },
    {
      key: "saved",
      title: "Saved at",
      width: 100,
      numeric: true,
      value: (row) => row.saved_s,
      render: (row) => duration(row.saved_s),
    },
    {
      key: "reason",
      title: "Why",
      width: 300,
      grows: 8,
      value: (row) => row.reason,
      render: (row) => h("span.aside", row.reason.replace(/^trialhead deleted it at .*? UTC: /, "")),
    },
  ].filter(Boolean);
}

export default {
  name: "checkpoints",
  title: "Checkpoints",
  create(page) {
    const [search, state] = [
      searchBox("Filter by path or reason", page.refresh),
      picker("State", page.refresh),
    ];
    const tiles = region(".tiles", (counts, stored) =>
      Object.entries(MEANINGS).map(([name, meaning]) =>
        tile(
          name[0].toUpperCase() + name.slice(1),
          count(counts[name] ?? 0),
          meaning || `${bytes(stored)} in storage`,
        ),
      ),
    );
    const chosen = region(
      ".chosen",
      (row) => row && [h("code", row.path), h("p", row.reason || "Its files match their manifest.")],
    );
    const table = sortableTable({ sort: { key: "state", direction: 1 }, onOpen: chosen.show });
    const none = empty("This run has saved no checkpoint.");
    const ledger = card("Ledger", { tools: [search, state] }, chosen, table, none);
    none.hidden = true;
    return {
      element: h(".view.fills", tiles, ledger),
      async update(head) {
        state.offer([["", "Every state"], ...Object.keys(MEANINGS)]);
        const { counts, stored, metric, rows, total } = await page.ask("checkpoints");
        const wanted = search.value.toLowerCase();
        const matches = (row) =>
          (!state.value || row.state === state.value) &&
          `${row.path} ${row.reason}`.toLowerCase().includes(wanted);
        tiles.show(counts, stored);
        [table.hidden, none.hidden] = [!total, total > 0];
        const listed =
          rows.length < total
            ? `${count(rows.length)} of ${count(total)}: the lost, then the kept, then the latest deleted`
            : countOf(total, "checkpoint");
        ledger.say(`${listed}, checked against storage. Click one for its whole story.`);
        table.show(columnsOf(metric, head.kind === "tune"), rows.filter(matches));
      },
    };
  },
};

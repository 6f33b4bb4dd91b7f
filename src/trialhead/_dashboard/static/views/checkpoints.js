// Every checkpoint that the run saved, and what became of it.

import { h, memo } from "th/dom.js";
import { bytes, capital, count, duration } from "th/format.js";
import { icon } from "th/icons.js";
import { get, linkTo, set } from "th/route.js";
import { tableCard, widthFor } from "th/table.js";
import { aside, badge, card, copyable, empty, longName, tile, trialLink } from "th/widgets.js";

const MEANINGS = {
  present: "",
  deleted: "by trialhead, under a rule",
  missing: "removed by something else",
  damaged: "changed by something else",
};
const ORDER = ["missing", "damaged", "present", "deleted"];
const nameOf = (row) => row.path.split("/").at(-1);

function modelOf({ rows, metric }, isSweep) {
  const columns = [
    {
      key: "path",
      title: "Checkpoint",
      width: widthFor(rows.map(nameOf), 160, 320),
      value: (row) => row.path,
      render: (row) => h("a", { href: linkTo({ checkpoint: row.id }) }, longName(nameOf(row))),
    },
    isSweep && {
      key: "trial",
      title: "Trial",
      width: widthFor(
        rows.map((row) => row.trial.label),
        116,
        300,
      ),
      value: (row) => row.trial.label,
      render: (row) => trialLink(row.trial),
    },
    {
      key: "state",
      title: "State",
      width: 112,
      value: (row) => row.state,
      rank: (row) => ORDER.indexOf(row.state),
      render: (row) => badge(row.state),
    },
    {
      key: "iteration",
      title: "Iter",
      heading: "Iteration",
      width: 60,
      numeric: true,
      value: (row) => row.iteration,
    },
    metric && {
      key: "value",
      title: metric,
      group: "metrics",
      width: 104,
      numeric: true,
      value: (row) => row.value,
    },
    {
      key: "size",
      title: "Size",
      heading: "Bytes",
      width: 80,
      numeric: true,
      value: (row) => row.size,
      render: (row) => bytes(row.size),
    },
    {
      key: "saved",
      title: "Saved at",
      heading: "Saved at second",
      width: 100,
      numeric: true,
      value: (row) => row.saved_s,
      render: (row) => duration(row.saved_s),
    },
    {
      key: "why",
      title: "Why",
      width: 300,
      grows: 8,
      value: (row) => row.reason,
      render: (row) => aside(row.reason.replace(/^trialhead deleted it at .*? UTC: /, "")),
    },
  ];
  return {
    rows: rows.map((row) => ({ ...row, id: `c${row.index}` })),
    columns: columns.filter(Boolean),
    states: ORDER,
    wordsOf: (row) => `${row.path} ${row.trial.label} ${row.reason}`,
  };
}

function storyOf(row, { folder, verify }) {
  const close = h(
    "button.quiet",
    { "aria-label": "Close", onclick: () => set({ checkpoint: null }) },
    icon("close"),
  );
  if (!row) return h(".chosen", h("header", "That checkpoint is not among those listed.", close));
  return h(
    ".chosen",
    h("header", badge(row.state), h("p", row.reason), close),
    copyable(
      "the checkpoint's path",
      row.path.includes("://") || row.path.startsWith("/") ? row.path : `${folder}/${row.path}`,
    ),
    row.state === "present" && [
      h("p", "Sizes match its manifest. The files were not read. To check their contents too, run:"),
      copyable("the command that verifies it", verify),
    ],
  );
}

export default {
  name: "checkpoints",
  title: "Checkpoints",
  describe(page) {
    const answer = page.ask("checkpoints");
    if (!answer?.rows) return null;
    const { counts, stored, rows, total } = answer;
    if (!total) return h(".view", card("Checkpoints", {}, empty("This run has saved no checkpoint.")));
    const tiles = Object.entries(MEANINGS).map(([state, meaning]) =>
      tile(capital(state), count(counts[state] ?? 0), meaning || `${bytes(stored)} in storage`),
    );
    const [model, id] = [memo("checkpoints", modelOf, answer, page.head.kind === "tune"), get("checkpoint")];
    const which =
      rows.length < total ? `They are the lost, the kept and the latest deleted of ${count(total)}. ` : "";
    const table = tableCard("Checkpoints", model, {
      noun: "checkpoint",
      prefix: "checkpoints.",
      file: `${page.head.name}-checkpoints`,
      example: "present iteration>10",
      note: `${which}Their sizes are checked against storage`,
      above:
        id &&
        storyOf(
          model.rows.find((row) => row.id === id),
          answer,
        ),
      sort: "state",
      onOpen: (row) => set({ checkpoint: row.id }),
      isMarked: (row) => row.id === id,
    });
    return h(".view.fills", h(".tiles", tiles), table);
  },
};

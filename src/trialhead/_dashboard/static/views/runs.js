// The runs in a folder.

import { h } from "th/dom.js";
import { countOf, duration, moment, number } from "th/format.js";
import { go, linkTo } from "th/route.js";
import { sortableTable } from "th/table.js";
import { STATES, badge, card, meter, searchBox } from "th/widgets.js";

const trialsOf = (run) =>
  run.kind === "tune" ? STATES.reduce((sum, it) => sum + (run.counts[it] ?? 0), 0) : null;
const bestOf = (run) => run.problem ?? (run.best ? `${run.objective.metric} ${number(run.best.value)}` : "");

function shares(run) {
  if (run.kind !== "tune")
    return run.kind
      ? h("span.aside", `${countOf(run.workers, "worker")}, ${countOf(run.reports, "report")}`)
      : "";
  return meter(
    STATES.map((it) => [run.counts[it], it, `${run.counts[it]} ${it}`]),
    trialsOf(run),
  );
}

const COLUMNS = [
  {
    key: "folder",
    title: "Run",
    width: 220,
    grows: 2,
    value: (run) => run.folder,
    render: (run) => h("a", { href: linkTo({ run: run.folder }) }, run.folder),
  },
  {
    key: "outcome",
    title: "State",
    width: 120,
    value: (run) => run.outcome,
    render: (run) => badge(run.outcome ?? "reading"),
  },
  { key: "trials", title: "Trials", width: 80, grows: 0.5, numeric: true, value: trialsOf },
  { key: "kind", title: "Progress", width: 190, grows: 1.5, value: (run) => run.kind, render: shares },
  { key: "best", title: "Best", width: 170, grows: 1.5, value: bestOf },
  {
    key: "elapsed",
    title: "Time",
    width: 110,
    numeric: true,
    value: (run) => run.elapsed_s,
    render: (run) => duration(run.elapsed_s),
  },
  {
    key: "began",
    title: "Started",
    width: 190,
    numeric: true,
    value: (run) => run.began_at,
    render: (run) => moment(run.began_at),
  },
];

export default {
  name: "runs",
  create({ refresh }) {
    const search = searchBox("Filter runs", refresh);
    const table = sortableTable({
      sort: { key: "began", direction: -1 },
      onOpen: (run) => go({ run: run.folder }),
    });
    return {
      element: h(".view.fills", card("Runs", { tools: [search] }, table)),
      update({ runs }) {
        table.show(
          COLUMNS,
          runs.filter(({ folder }) => folder.toLowerCase().includes(search.value.toLowerCase())),
        );
      },
    };
  },
};

// The runs in a folder.

import { h, memo } from "th/dom.js";
import { countOf, duration, moment, short, sortedNumbers, sum } from "th/format.js";
import { linkToRun } from "th/route.js";
import { tableCard, widthFor } from "th/table.js";
import { compareButton } from "th/views/compare.js";
import { STATES, aside, badge, longName, meter } from "th/widgets.js";

const OUTCOMES = ["running", "finished", "interrupted", "failed", "damaged", "unreadable"];
const trialsOf = (run) => (run.kind === "tune" ? sum(STATES.map((it) => run.counts[it])) : null);

const metricsOf = (run) => run.objectives?.map((it) => it.metric).join(", ");

function progressOf(run) {
  if (run.kind === "tune")
    return meter(
      STATES.map((it) => [run.counts[it], it, `${run.counts[it]} ${it}`]),
      trialsOf(run),
    );
  return aside(
    run.problem ?? (run.kind && `${countOf(run.workers, "worker")}, ${countOf(run.reports, "report")}`),
  );
}

function modelOf({ runs }) {
  const rows = runs.map((run) => ({
    ...run,
    id: run.folder,
    label: run.folder,
    state: run.outcome ?? "reading",
  }));
  const bests = sortedNumbers(rows.map((run) => run.best?.value));
  const columns = [
    {
      key: "run",
      title: "Run",
      width: widthFor(
        rows.map(({ label }) => label),
        150,
        300,
      ),
      grows: 2,
      value: (run) => run.label,
      render: (run) => h("a", { href: linkToRun(run.folder) }, longName(run.label)),
    },
    {
      key: "state",
      title: "State",
      width: 116,
      value: (run) => run.state,
      render: (run) => badge(run.state),
    },
    { key: "trials", title: "Trials", width: 72, grows: 0.5, numeric: true, value: trialsOf },
    {
      key: "kind",
      title: "Progress",
      heading: "Kind",
      width: 150,
      grows: 1.5,
      value: (run) => run.kind,
      render: progressOf,
    },
    { key: "metric", title: "Metric", width: 96, value: metricsOf },
    {
      key: "best",
      title: "Best",
      group: "metrics",
      width: 104,
      numeric: true,
      value: (run) => run.best?.value,
      render: (run) =>
        run.best || !run.front?.length
          ? short(run.best?.value, bests)
          : aside(`front of ${run.front.length}`),
    },
    {
      key: "seconds",
      title: "Time",
      heading: "Seconds",
      width: 104,
      numeric: true,
      value: (run) => run.elapsed_s,
      render: (run) => duration(run.elapsed_s),
    },
    {
      key: "started",
      title: "Started",
      width: 176,
      numeric: true,
      value: (run) => run.began_at,
      exported: (run) => run.began_at && new Date(run.began_at * 1000).toISOString(),
      render: (run) => moment(run.began_at),
    },
  ];
  return { rows, columns, states: OUTCOMES, wordsOf: (run) => `${run.label} ${metricsOf(run)}` };
}

export default {
  name: "runs",
  title: "All runs",
  describe({ listing }) {
    if (!listing?.runs) return null;
    const table = tableCard("Runs", memo("runs", modelOf, listing), {
      noun: "run",
      prefix: "runs.",
      file: `${listing.name}-runs`,
      example: "best<0.1 finished",
      tools: compareButton(),
      sort: "-started",
      pick: { parameter: "runs", valueOf: (run) => run.folder },
      onOpen: (run) => (location.hash = linkToRun(run.folder)),
    });
    return h(".view.fills", table);
  },
};

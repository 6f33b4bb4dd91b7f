// The best trials where there is no single best score: a Pareto front, or leaders under fresh seeds.

import { chart } from "th/chart.js";
import { h } from "th/dom.js";
import { largest, short, smallest, someOf, sortedNumbers } from "th/format.js";
import { linkTo } from "th/route.js";
import { aside, badge, card, chosen, empty, picker, plainTable, trialLink } from "th/widgets.js";

/** Empty if there is none. */
export function intervalOf({ low, high }) {
  const ends = sortedNumbers([low, high]);
  return low == null ? "" : `${short(low, ends)} to ${short(high, ends)}`;
}

export function frontCards(page, height) {
  const { objectives, front } = page.head;
  const metrics = objectives.map(({ metric }) => metric);
  const across = chosen("across", metrics);
  const others = metrics.filter((metric) => metric !== across);
  const up = chosen("up", others);
  const answer = page.ask("front", { across, up });
  const tools = metrics.length > 2 && [picker("Across", "across", metrics), picker("Up", "up", others)];
  const trials = answer?.trials ?? [];
  const numbers = metrics.map((_, place) => sortedNumbers(trials.map(({ values }) => values[place])));
  const rows = trials.map((it) => [
    trialLink(it),
    ...it.values.map((value, place) => short(value, numbers[place])),
  ]);
  const titles = ["Trial", ...objectives.map(({ metric, mode }) => `>${metric} (${mode})`)];
  const all = h(
    "a.button",
    { href: linkTo({ view: "trials", filter: "front=yes", finding: null }) },
    "With configs",
  );
  return [
    card(
      "Pareto front",
      { note: answer?.plot?.note, tools },
      chart(`front.${across}.${up}`, height, answer?.plot ?? answer),
    ),
    card(
      "On the front",
      { note: someOf(trials.length, front.length, "trial"), tools: trials.length > 0 && all },
      trials.length
        ? h(".front", { "data-pane": "front" }, plainTable(titles, rows))
        : answer && empty("None yet."),
    ),
  ];
}

/** Each seed's value, their mean and its interval, on an axis from `from` to `to`. */
function intervalBar({ mean, low, high, values }, [from, to], colour) {
  const at = (value) => (to > from ? (100 * (value - from)) / (to - from) : 50);
  return h(
    ".interval",
    { style: `--tint: var(--${colour})` },
    low != null && h(".bar", { style: `left: ${at(low)}%; width: ${at(high) - at(low)}%` }),
    values.map((value) => h(".seed", { style: `left: ${at(value)}%`, title: short(value) })),
    mean != null && h(".mean", { style: `left: ${at(mean)}%` }),
  );
}

export function confirmedCard(leaders, { metric }) {
  const drawn = leaders.flatMap(({ low, high, values }) => [low, high, ...values]).filter((it) => it != null);
  const means = sortedNumbers(leaders.map(({ mean }) => mean));
  const rows = leaders.map((it, place) => [
    trialLink(it),
    short(it.mean ?? "–", means),
    intervalOf(it) || "–",
    intervalBar(it, [smallest(drawn), largest(drawn)], place ? "accent" : "best"),
    [it.n, it.failed > 0 && aside(`, ${it.failed} failed`)],
    short(it.search),
    it.mean == null
      ? badge("failed", "no result")
      : !place
        ? badge("present", "best")
        : it.tied
          ? badge("warning", "can't be told from the best")
          : badge("stopped", "worse"),
  ]);
  const titles = ["Leader", `>Mean ${metric}`, ">95% interval", "", ">Seeds", ">In the search", "Verdict"];
  return card(
    "Confirmed",
    {
      note: "The search's leaders, run again in full under fresh seeds. The verdict compares them seed by seed.",
    },
    plainTable(titles, rows),
  );
}

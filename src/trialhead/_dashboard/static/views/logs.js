// What one worker printed, and how it failed.

import { h, region } from "th/dom.js";
import { bytes, countOf } from "th/format.js";
import { go } from "th/route.js";
import { orAbsent, report } from "th/source.js";
import { badge, card, empty, picker, searchBox } from "th/widgets.js";

const MAX_LISTED = 200;
const FOLLOW_WITHIN_PX = 40;

function trialList(page) {
  const rows = new Map();
  let since = {};
  const search = searchBox("Find a trial", page.refresh);
  const list = region(".choices", (shown, hidden, chosen) => [
    shown.map(({ id, label, state }) =>
      h(
        "button",
        { "aria-current": id === chosen && "true", onclick: () => pick(id) },
        h("span", label),
        badge(state),
      ),
    ),
    hidden > 0 && empty(`${countOf(hidden, "more trial")}: type to find one.`),
  ]);
  const element = h("section.card.side", search, list);
  element.chosen = page.route.of;

  function pick(id) {
    getSelection().removeAllRanges();
    element.chosen = id;
    page.refresh();
  }

  element.update = async () => {
    const answer = await page.ask("trials", since);
    since = report ? {} : { epoch: answer.epoch, revision: answer.revision };
    answer.rows.forEach(({ id, label, state, index }) => rows.set(id, { id, label, state, index }));
    const urgency = ({ state }) => (state === "failed" ? 0 : state === "running" ? 1 : 2);
    const found = [...rows.values()].filter(({ label, state }) =>
      `${label} ${state}`.includes(search.value.trim()),
    );
    found.sort((a, b) => urgency(a) - urgency(b) || a.index - b.index);
    element.chosen ??= found[0]?.id;
    list.show(found.slice(0, MAX_LISTED), found.length - MAX_LISTED, element.chosen);
  };
  return element;
}

function render(lines, failures, none) {
  if (!lines.length && !failures.length) return empty(none);
  return [
    h("pre", lines.join("\n")),
    failures.map(([title, text]) => h("pre.failure", h("b", `${title}\n`), text)),
  ];
}

export default {
  name: "logs",
  title: "Logs",
  create(page) {
    const [trials, rank, search] = [
      trialList(page),
      picker("Rank", page.refresh),
      searchBox("Filter lines", page.refresh),
    ];
    const output = region(".log", render);
    const details = h("button", { onclick: () => go({ trial: shown }) }, "Details");
    const sheet = card("Output", { tools: [search, rank, details] }, output);
    let shown;
    return {
      element: h(".view.fills.split", trials, sheet),
      async update(head) {
        trials.hidden = head.kind !== "tune";
        if (!trials.hidden) await trials.update();
        const [trial, before] = [trials.chosen ?? head.first_trial, shown];
        if (trial == null) return output.show([], [], "No trial has started yet.");
        shown = trial;
        const about = await page.ask("trial", { trial }).catch(orAbsent);
        rank.offer(Array.from({ length: about.ranks || 1 }, (_, it) => [String(it), `rank ${it}`]));
        const log = await page.ask("log", { trial, rank: rank.value }).catch(orAbsent);
        const failures = (about.attempts ?? []).flatMap(({ number, failures: all }) =>
          all.map((it) => [
            `Attempt ${number} failed${about.ranks > 1 ? ` on rank ${it.rank}` : ""}`,
            it.text,
          ]),
        );
        const wanted = search.value.toLowerCase();
        const follows =
          trial !== before || output.scrollHeight - output.scrollTop - output.clientHeight < FOLLOW_WITHIN_PX;
        const absent = report?.logs === false ? "This report was written without logs." : log.absent;
        const lines = (log.lines ?? []).filter((line) => line.toLowerCase().includes(wanted));
        output.show(lines, failures, absent ?? (wanted ? "No line matches." : "It printed nothing."));
        if (follows) output.scrollTop = output.scrollHeight;
        const cut = log.left_out
          ? `Only the end. The logs command also shows the ${bytes(log.left_out)} before it.`
          : "";
        sheet.say(
          cut,
          head.kind === "tune" ? `Output of ${about.label ?? trial}` : `Output of rank ${rank.value}`,
        );
      },
    };
  },
};

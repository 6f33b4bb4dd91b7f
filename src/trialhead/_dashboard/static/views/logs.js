// What one worker printed, and how it failed. Once the reader scrolls up, the text holds still.

import { h, kept, memo } from "th/dom.js";
import { bytes, countOf, someOf } from "th/format.js";
import { get, linkTo, set } from "th/route.js";
import { report } from "th/source.js";
import { filtered } from "th/table.js";
import { failuresOf } from "th/views/trial.js";
import { trialsModel } from "th/views/trials.js";
import { badge, card, chosen, empty, hintsOf, longName, picker, searchBox } from "th/widgets.js";

const MAX_LISTED = 200;
const FOLLOW_WITHIN_PX = 40;
const AFTER_A_MATCH_BYTES = 1000;
const ENDED = ["finished", "stopped", "failed"];
const NEWEST = { before: null, line: null };
let placed = {}; // The pane and the answer that were last scrolled to.
let isHolding = false; // The link has just been pinned to what is shown, which must not move.

function byUrgency(rows) {
  const urgency = ({ state }) => (state === "failed" ? 0 : state === "running" ? 1 : 2);
  return rows.toSorted((a, b) => urgency(a) - urgency(b));
}

function trialList(found, rows, shown) {
  const choices = rows.slice(0, MAX_LISTED).map(({ id, label, state }) => {
    const attributes = {
      key: id,
      "aria-current": id === shown && "true",
      onclick: () => set({ of: id, ...NEWEST }),
    };
    return h("button", attributes, longName(label), badge(state));
  });
  const more =
    rows.length > MAX_LISTED &&
    empty(`${countOf(rows.length - MAX_LISTED, "more trial")}: type to find one.`);
  return h(
    "section.card.side",
    searchBox("Find a trial", "logs.filter"),
    hintsOf(found),
    h(".choices", { "data-pane": "trials" }, choices, more),
  );
}

/** A match leads to its place in the log. A report is searched here, and a log by the server. */
function linesOf({ lines, offsets }, find, marked) {
  const drawn = lines.map((text, place) => {
    const line = offsets[place];
    if (!find) return h("div", { key: line, "aria-current": String(line) === marked && "true" }, text || " ");
    if (report && !text.toLowerCase().includes(find.toLowerCase())) return null;
    const before = report ? null : offsets[place] + 4 * text.length + AFTER_A_MATCH_BYTES;
    return h(
      "button",
      { key: line, onclick: () => set({ find: null, line, before }), title: "Show it in its place" },
      text,
    );
  });
  return h(".lines", drawn);
}

function scrollIntoPlace(pane, log) {
  if (placed.pane === pane && placed.log === log) return;
  const marked = pane.querySelector("[aria-current]");
  if (!isHolding || placed.pane !== pane)
    pane.scrollTop = marked ? marked.offsetTop - pane.clientHeight / 2 : pane.scrollHeight;
  placed = { pane, log };
  isHolding &&= get("before") === String(log.end);
}

function output(page, trial, rank) {
  const [find, before] = [get("find"), get("before")];
  const query = { trial: trial.id, rank, ...(!report && { find, before }) };
  const log = kept(
    `log ${page.run} ${trial.id} ${rank} ${find}`,
    page.ask("log", query, { once: before != null }),
  );
  if (!log?.lines)
    return {
      pane: h(
        ".log",
        log && empty(report?.logs === false ? "This report was written without logs." : log.absent),
      ),
    };
  const lines = memo("lines", linesOf, log, find, get("line"));
  const isLast = ({ number }) => number === trial.attempts.at(-1).number && trial.state === "failed";
  const { true: final = [], false: earlier = [] } = Object.groupBy(failuresOf(trial), isLast);
  const shown = ({ title, text }) => h("pre.failure", h("b", `${title}\n`), text);
  const mayPrint = page.head.outcome === "running" && !ENDED.includes(trial.state);
  function onscroll({ target }) {
    const isUp = target.scrollHeight - target.scrollTop - target.clientHeight > FOLLOW_WITHIN_PX;
    if (!isUp || before != null || !mayPrint) return;
    isHolding = true;
    set({ before: log.end });
  }
  const hasEarlier = !report && (find ? log.found > log.lines.length : log.offsets[0] > 0);
  const attributes = {
    key: `${trial.id} ${rank}`,
    "data-pane": "log",
    tabindex: 0,
    "aria-label": "Output",
    onscroll,
    drawn: (pane) => scrollIntoPlace(pane, log),
  };
  return {
    note: find
      ? `${report ? countOf(lines.children.length, "line") : someOf(log.lines.length, log.found, "line")} found`
      : log.offsets[0] > 0 && `${bytes(log.offsets[0])} come before this`,
    pane: [
      earlier.length > 0 &&
        h("details.earlier", h("summary", countOf(earlier.length, "earlier failure")), earlier.map(shown)),
      h(
        ".log",
        attributes,
        hasEarlier &&
          h("button", { onclick: () => set({ before: log.offsets[0], line: null }) }, "Show earlier lines"),
        lines.children.length ? lines : empty(find ? "No line matches." : "It printed nothing."),
        !find && before == null && final.map(shown),
      ),
    ],
  };
}

export default {
  name: "logs",
  title: "Logs",
  describe(page) {
    const isSweep = page.head.kind === "tune";
    const model = isSweep && trialsModel(page);
    if (isSweep && !model) return null;
    const found = isSweep && filtered("logs.filter", model);
    const rows = isSweep && memo("by urgency", byUrgency, found.rows);
    const id = get("of") ?? (isSweep ? rows[0]?.id : page.head.first_trial);
    // Without this, the view would move on to whichever trial fails next.
    if (id && isSweep && !get("of")) set({ of: id });
    const trial = id ? page.ask("trial", { trial: id }) : { absent: "No trial has started yet." };
    const ranks = Array.from({ length: trial?.ranks || 1 }, (_, it) => String(it));
    const rank = chosen("rank", ranks);
    const { note, pane } = trial?.attempts
      ? output(page, trial, rank)
      : { pane: h(".log", trial && empty(trial.absent)) };
    const tools = [
      get("before") != null && h("button.primary", { onclick: () => set(NEWEST) }, "Go to the newest"),
      searchBox("Search the log", "find", { also: NEWEST }),
      picker(
        "Rank",
        "rank",
        ranks.map((it) => [it, `rank ${it}`]),
        { also: NEWEST },
      ),
      id && h("a.button", { href: linkTo({ trial: id }) }, "Details"),
    ];
    const title = isSweep ? (trial?.label ?? id ?? "Output") : `Output of rank ${rank}`;
    return h(
      ".view.fills.split",
      isSweep && trialList(found, rows, id),
      card(title, { key: "output", note, tools }, pane),
    );
  },
};

// The small parts that views are made of. Each control shows and sets one of the link's parameters.

import { h, redraw } from "th/dom.js";
import { count, exact } from "th/format.js";
import { icon } from "th/icons.js";
import { get, linkTo, set } from "th/route.js";

export const STATES = ["finished", "stopped", "failed", "running", "paused", "waiting"];
const KEPT_END = 12;
const COPIED_MS = 1500;

export const badge = (state, text = state) => h("span.badge", { "data-state": state }, text);
export const empty = (text) => h("p.empty", text);
export const aside = (...text) => h("span.aside", text);

/** Where it doesn't fit it is cut in the middle, since names that are alike mostly differ at their ends. */
export function longName(text) {
  const characters = [...(text ?? "")];
  if (characters.length <= KEPT_END + 4) return h("span.name", h("span", text));
  const [start, end] = [characters.slice(0, -KEPT_END), characters.slice(-KEPT_END)];
  return h("span.name", { title: text }, h("span", start.join("")), h("span", end.join("")));
}

export const trialLink = ({ id, label }, more) =>
  h("a.trial", { key: id, href: linkTo({ trial: id, ...more }) }, longName(label));

/** `rest` stands for those that are not named. */
export function trialLinks({ trials, more_trials }, rest = aside(`and ${count(more_trials)} more`)) {
  return h(
    "span.links",
    trials.map((it) => trialLink(it)),
    more_trials > 0 && rest,
  );
}

export function card(title, { tools = [], note, key = title }, ...body) {
  const heading = h("div", h("h2", longName(title)), note && h("p.note", note));
  return h("section.card", { key }, h("header", heading, h(".tools", tools)), body);
}

export function tile(label, value, ...detail) {
  return h(".tile", h(".label", longName(label)), h(".value", value), h(".detail", detail));
}

/** `entries` are `[name, value]`, and a value is a cell or a part of the page. */
export function pairs(entries) {
  const rows = entries.map(([name, value]) => [
    h("dt", longName(name)),
    h("dd", value?.tag ? value : exact(value)),
  ]);
  return h("dl.pairs", rows);
}

/** `parts` are `[amount, colour, title]`, as shares of `whole`. */
export function meter(parts, whole) {
  const bars = parts
    .filter(([amount]) => amount > 0)
    .map(([amount, colour, title]) =>
      h("span", { title, style: `width: ${(100 * amount) / whole}%; background: var(--${colour})` }),
    );
  return h(".meter", bars);
}

export const swatch = (colour, shape = "line") =>
  h(`i.swatch.${shape}`, { style: `color: var(--${colour})` });

/** `entries` are `[text, colour, shape]`. */
export const legend = (entries) =>
  h(
    ".legend",
    entries.map(([text, colour, shape]) => h("span", swatch(colour, shape), longName(text))),
  );

/** A short table. A title that starts with ">" is set flush right. */
export function plainTable(titles, rows) {
  const side = (column) => (titles[column].startsWith(">") ? ".numeric" : "");
  const head = titles.map((title, column) => h(`th${side(column)}`, title.replace(/^>/, "")));
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((value, column) => h(`td${side(column)}`, value)),
    ),
  );
  return h(".scrolls", h("table.plain", h("thead", h("tr", head)), h("tbody", body)));
}

/** The parameter's value if it is one of these, or else the first. */
export const chosen = (parameter, values) => values.find((it) => it === get(parameter)) ?? values[0];

/** `options` are `[value, text]` pairs or plain strings. A choice also sets the parameters in `also`. */
export function picker(label, parameter, options, { value = get(parameter), also } = {}) {
  const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const attributes = {
    key: label,
    "aria-label": label,
    value: (entries.find((it) => it[0] === value) ?? entries[0])?.[0],
    onchange: ({ target }) => set({ [parameter]: target.value, ...also }),
  };
  return (
    entries.length > 1 &&
    h(
      "select",
      attributes,
      entries.map(([value, text]) => h("option", { value }, text)),
    )
  );
}

export const pressable = (label, isOn, onclick) =>
  h("button.toggle", { key: label, "aria-pressed": String(isOn), onclick }, longName(label));

export function toggle(label, parameter, value) {
  const isOn = get(parameter) === value;
  return pressable(label, isOn, () => set({ [parameter]: isOn ? null : value }));
}

export const searchBox = (label, parameter, { example, also } = {}) =>
  h("input", {
    type: "search",
    placeholder: example ? `Filter, as in ${example}` : label,
    "aria-label": label,
    spellcheck: "false",
    autocapitalize: "off",
    value: get(parameter) ?? "",
    oninput: ({ target }) => set({ [parameter]: target.value, ...also }),
  });

/** Why a filter left what it did. */
export function hintsOf({ rows, hints }, noun) {
  const said = hints.length || rows.length || !noun ? hints : [`No ${noun} meets all of these at once.`];
  return said.length > 0 && h("p.hint", { role: "status" }, said.join(" "));
}

export const csvButton = (onclick) =>
  h("button", { onclick, "aria-label": "Download as CSV" }, icon("download"), "CSV");

let copied = null;

/** The newer clipboard API is missing on a page that is served over plain HTTP. */
function copy(name, text) {
  function oncopy(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", oncopy);
  copied = document.execCommand("copy") ? name : null;
  document.removeEventListener("copy", oncopy);
  setTimeout(() => {
    if (copied === name) copied = null;
    redraw();
  }, COPIED_MS);
  redraw();
}

/** Without a `label`, it is only an icon. */
export function copyButton(what, text, label) {
  const name = `Copy ${what}`;
  return h(
    label ? "button" : "button.quiet.copy",
    { "aria-label": name, title: name, onclick: () => copy(name + text, text) },
    icon(copied === name + text ? "done" : "copy"),
    label,
  );
}

/** A command or a path. */
export const copyable = (what, text) => h(".copyable", h("code", text), copyButton(what, text));

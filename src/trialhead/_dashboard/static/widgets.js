// The small parts that views are made of.

import { fill, h, onChange } from "th/dom.js";
import { count, number } from "th/format.js";
import { linkTo } from "th/route.js";

export const STATES = ["finished", "stopped", "failed", "running", "paused", "waiting"];

export const badge = (state, text = state) => h("span.badge", { "data-state": state }, text);
export const trialLink = ({ id, label }) => h("a.trial", { href: linkTo({ trial: id }) }, label);
export const empty = (text) => h("p.empty", text);

export function trialLinks({ trials, more_trials }) {
  return h(
    "span.links",
    trials.map(trialLink),
    more_trials > 0 && h("span.aside", `and ${count(more_trials)} more`),
  );
}

/** Its `say` sets the line under the title. */
export function card(title, { tools = [], note = "" }, ...body) {
  const [heading, caption] = [h("h2", title), h("p.note", note)];
  const element = h("section.card", h("header", h("div", heading, caption), h(".tools", tools)), body);
  element.say = onChange((text, newTitle = title) => {
    caption.textContent = text;
    heading.textContent = newTitle;
  });
  return element;
}

export function tile(label, value, ...detail) {
  return h(".tile", h(".label", { title: label }, label), h(".value", value), h(".detail", detail));
}

export function pairs(entries) {
  return h(
    "dl.pairs",
    entries.map(([key, value]) => [
      h("dt", { title: key }, key),
      h("dd", value instanceof Node ? value : number(value)),
    ]),
  );
}

/** `parts` are `[amount, colour, title]`, as shares of `whole`. */
export function meter(parts, whole) {
  return h(
    ".meter",
    parts
      .filter(([amount]) => amount > 0)
      .map(([amount, colour, title]) => {
        const part = h("span", { title });
        part.style.width = `${(100 * amount) / whole}%`;
        part.style.background = `var(--${colour})`;
        return part;
      }),
  );
}

/** `entries` are `[text, colour, shape]`. */
export function legend(entries) {
  return entries.map(([text, colour, shape = "line"]) => {
    const swatch = h(`i.${shape}`);
    swatch.style.color = `var(--${colour})`;
    return h("span", swatch, text);
  });
}

/** A short table. A title that starts with ">" is set flush right. */
export function plainTable(titles, rows) {
  const side = (column) => (titles[column].startsWith(">") ? ".numeric" : "");
  const head = h(
    "tr",
    titles.map((title, column) => h(`th${side(column)}`, title.replace(">", ""))),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      row.map((value, column) => h(`td${side(column)}`, value)),
    ),
  );
  return h(".scrolls", h("table.plain", h("thead", head), h("tbody", body)));
}

/** Its `offer` takes `[value, text]` pairs or plain strings, and keeps the choice where it can. */
export function picker(label, onchange) {
  const element = h("select", { "aria-label": label, onchange });
  element.offer = onChange((options) => {
    const chosen = element.value;
    const entries = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    fill(
      element,
      entries.map(([value, text]) => h("option", { value }, text)),
    );
    if (entries.some(([value]) => value === chosen)) element.value = chosen;
    element.hidden = entries.length < 2;
  });
  return element;
}

export function toggle(label, onchange, pressed = false) {
  const element = h("button.toggle", { "aria-pressed": String(pressed) }, label);
  element.isOn = () => element.getAttribute("aria-pressed") === "true";
  element.addEventListener("click", () => {
    element.setAttribute("aria-pressed", String(!element.isOn()));
    onchange();
  });
  return element;
}

export const searchBox = (label, oninput) =>
  h("input", { type: "search", placeholder: label, "aria-label": label, oninput });

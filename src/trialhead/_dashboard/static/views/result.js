// What a reader takes away from a trial: exact values, its config, its commands and its checkpoints.

import { h } from "th/dom.js";
import { exact, someOf } from "th/format.js";
import { copyButton, copyable, empty, pairs } from "th/widgets.js";

const COMMANDS = { rerun: "Run it by hand", stop: "Stop it", add: "Add a trial like it" };

/** `size` is how many there are in all. */
export function valueList(entries, size = entries.length) {
  if (!entries.length) return empty("Nothing.");
  const rows = entries.map(([name, cell]) => [
    name,
    h("span.value", exact(cell), copyButton(name, exact(cell))),
  ]);
  return [
    pairs(rows),
    entries.length < size && h("p.note", `${someOf(entries.length, size, "key")} are shown.`),
  ];
}

export const configButtons = ({ json, python }) =>
  json && [
    copyButton("the config as JSON", json, "JSON"),
    copyButton("the config as Python", python, "Python"),
  ];

export const configOf = ({ config, sizes, has_stand_ins }) => [
  valueList(config, sizes?.config),
  has_stand_ins && h("p.note", "A copy has text in place of each object and secret."),
];

/** The page changes nothing itself. */
export function pathsAndCommands({ checkpoints, folder, commands }) {
  const lines = Object.entries(COMMANDS).map(([verb, title]) => [title, commands[verb]]);
  return [...checkpoints, ["Folder", folder], ...lines]
    .filter(([, text]) => text)
    .map(([title, text]) => h(".labelled", { key: title }, h("h3", title), copyable(`"${title}"`, text)));
}

// The address's fragment holds every choice that the reader makes, so a link is the whole view.

import { redraw } from "th/dom.js";

const ACROSS_RUNS = /^(runs|trials)($|\.)/; // What is chosen for a comparison, and the list of runs.

const parameters = () => new URLSearchParams(location.hash.slice(1));
export const get = (name) => parameters().get(name);
export const getAll = (name) => parameters().getAll(name);
export const names = () => [...parameters().keys()];

/** A change to null or "" removes its parameter, and a list repeats it. */
export function linkTo(changes) {
  const changed = parameters();
  for (const [name, value] of Object.entries(changes)) {
    changed.delete(name);
    for (const item of [value].flat()) if (item != null && item !== "") changed.append(name, item);
  }
  return `#${changed}`.replaceAll("%2F", "/");
}

/** Another run, or with null the list of runs. It keeps nothing that was chosen within this one. */
export function linkToRun(run, more = {}) {
  const dropped = names().filter((name) => !ACROSS_RUNS.test(name));
  return linkTo({ ...Object.fromEntries(dropped.map((name) => [name, null])), run, ...more });
}

/** The run that is the sweep of this number, from 1, of the `count` that ran under a folder's name. */
export const sweepName = (folder, number, count) =>
  (number === count && folder) || `${folder && `${folder}/`}sweep-${number}`;

/** A step that Back undoes. */
export function go(changes) {
  location.hash = linkTo(changes);
}

/** An adjustment of the present view. */
export function set(changes) {
  history.replaceState(null, "", linkTo(changes));
  redraw();
}

export const toggled = (list, item) =>
  list.includes(item) ? list.filter((it) => it !== item) : [...list, item];

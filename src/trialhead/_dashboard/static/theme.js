// Light or dark: the system's choice, until the reader makes their own.

import { redraw } from "th/dom.js";

const KEY = "trialhead-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
let chosen = null;

const isDark = () => (chosen ? chosen === "dark" : system.matches);

function apply() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  redraw();
}

export function toggleTheme() {
  chosen = isDark() ? "light" : "dark";
  apply();
  try {
    localStorage.setItem(KEY, chosen);
  } catch {
    // Some browsers give a file no storage. The choice then lasts as long as the page.
  }
}

try {
  chosen = localStorage.getItem(KEY);
} catch {
  chosen = null;
}
system.addEventListener("change", apply);
apply();

/** One of css/colors.css by its name, which may end in an alpha, as in "accent/40". */
export function color(name) {
  const [base, alpha = ""] = name.split("/");
  return getComputedStyle(document.documentElement).getPropertyValue(`--${base}`).trim() + alpha;
}

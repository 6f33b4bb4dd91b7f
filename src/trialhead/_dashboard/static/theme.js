// Light or dark: the system's choice, until the reader makes their own.

const KEY = "trialhead-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
let chosen = null;

const isDark = () => (chosen ? chosen === "dark" : system.matches);

function apply() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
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

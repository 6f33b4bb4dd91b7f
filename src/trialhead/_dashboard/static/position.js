// Where the reader was on each link: how far each pane was scrolled, and what had the focus.

const KEY = "trialhead-positions";
const MAX_KEPT = 50;
const FOCUSABLE = "a, button, input, select, summary, [tabindex]";
const panes = () => [...document.querySelectorAll("[data-pane]")];
const nameOf = (element) => `${element.tagName} ${element.ariaLabel ?? element.textContent}`;
const alike = (name) => [...document.querySelectorAll(FOCUSABLE)].filter((it) => nameOf(it) === name);

// Some browsers give a file no storage. Positions then last as long as the page.
function stored(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

const positions = new Map(stored((storage) => JSON.parse(storage.getItem(KEY))));

export function savePosition(link) {
  const focused = document.activeElement.matches(FOCUSABLE) && document.activeElement;
  positions.delete(link);
  positions.set(link, {
    scrolls: Object.fromEntries(panes().map((it) => [it.dataset.pane, [it.scrollLeft, it.scrollTop]])),
    focus: focused && [nameOf(focused), alike(nameOf(focused)).indexOf(focused)],
  });
  stored((storage) => storage.setItem(KEY, JSON.stringify([...positions].slice(-MAX_KEPT))));
}

/** `draw` comes between the two steps, since a table has only the rows that are scrolled into sight. */
export function restorePosition(link, draw) {
  const { scrolls, focus } = positions.get(link) ?? {};
  if (!scrolls) return;
  for (const pane of panes()) if (scrolls[pane.dataset.pane]) pane.scrollTo(...scrolls[pane.dataset.pane]);
  draw();
  if (focus) alike(focus[0])[focus[1]]?.focus({ preventScroll: true });
}

// Redrawing under a pressed button would swallow the click, or end the drag.

const LONGEST_WAIT_MS = 5000; // A release can go unheard, as when a menu opens.
let pressed = null;
let release = () => {};

function onPress({ target, button }) {
  release();
  if (button !== 0 || target.closest("input, select")) return;
  pressed = new Promise((resolve) => {
    release = resolve;
    setTimeout(resolve, LONGEST_WAIT_MS);
  });
}

addEventListener("pointerdown", onPress, true);
// The click comes after the release.
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => setTimeout(release), true);

/** Passes a value on once the pointer is up. */
export async function whenReleased(value) {
  await pressed;
  return value;
}

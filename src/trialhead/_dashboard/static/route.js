// The address's fragment says which run, view and trial are shown, so every screen has a link.

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function linkTo(changes) {
  const kept = Object.entries({ ...current(), ...changes }).filter(([, value]) => value != null);
  return `#${new URLSearchParams(kept)}`;
}

export function go(changes) {
  location.hash = linkTo(changes);
}

export const openTrial = (trial) => go({ trial });

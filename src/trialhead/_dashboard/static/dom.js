// Builds elements. Text only ever becomes text nodes, so nothing that a user wrote is read as markup.

/** `h("a.link", {href, onclick}, ...children)`. Children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Calls `draw` only with new arguments, so that a poll leaves selections and scrolling alone. */
export function onChange(draw) {
  let shown;
  return (...values) => {
    const text = JSON.stringify(values);
    if (text !== shown) draw(...values);
    shown = text;
  };
}

function holdsSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && element.contains(selection.anchorNode);
}

/** An element whose children follow the values given to its `show`, except while its text is selected. */
export function region(selector, render) {
  const element = h(selector);
  const draw = onChange((...values) => fill(element, render(...values)));
  element.show = (...values) => holdsSelection(element) || draw(...values);
  return element;
}

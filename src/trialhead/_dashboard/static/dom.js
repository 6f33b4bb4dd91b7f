// Views describe the page, and `patch` changes only what differs. So focus, scrolling and selected text hold.
// Text only ever becomes text nodes, so nothing that a user wrote is read as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "text", "title"]);
const PROPERTIES = new Set(["value", "checked"]); // The reader changes these, so they are set every time.
const OURS = new Set(["key", "drawn"]);
const described = new WeakMap();
let [memos, usedMemos] = [new Map(), new Map()];

/**
 * `h("a.link", {href, onclick}, ...children)`. Children that are null, false or "" are left out.
 * An element is reused only under the same `key`. `drawn` gets it after each patch.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const attributes = { class: classes.join(" ") || null, ...given };
  return { tag: tag || "div", kind: `${selector} ${given.key ?? ""}`, attributes, children: listed(rest) };
}

const listed = (children) => children.flat(Infinity).filter((it) => it != null && it !== false && it !== "");

export function patch(parent, ...children) {
  const [hooks, focused] = [[], document.activeElement];
  patchChildren(parent, listed(children), hooks);
  // An element that is moved loses the focus.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  [memos, usedMemos] = [usedMemos, new Map()];
  hooks.forEach((hook) => hook());
}

function patchChildren(parent, children, hooks) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), (node) => described.get(node)?.kind);
  const nodes = children.map((child) => spare.get(child.kind)?.pop() ?? create(child));
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  nodes.forEach((node, place) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (children[place].tag) patchElement(node, children[place], hooks);
    else if (node.data !== String(children[place])) node.data = children[place];
  });
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

function patchElement(element, wanted, hooks) {
  const before = described.get(element) ?? { attributes: {}, children: [] };
  if (before === wanted) return;
  described.set(element, wanted);
  const { attributes, children } = wanted;
  for (const name in { ...before.attributes, ...attributes }) {
    const value = attributes[name];
    if (value === before.attributes[name] || PROPERTIES.has(name) || OURS.has(name)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), dispatch);
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (children.length || before.children.length) patchChildren(element, children, hooks);
  for (const name of PROPERTIES)
    if (name in attributes && element[name] !== attributes[name]) element[name] = attributes[name];
  if (attributes.drawn) hooks.push(() => attributes.drawn(element));
}

const dispatch = (event) => described.get(event.currentTarget).attributes[`on${event.type}`]?.(event);

/** `make(...inputs)`, or what that gave under this name at the last patch, if the inputs are the same. */
export function memo(name, make, ...inputs) {
  let known = usedMemos.get(name) ?? memos.get(name);
  if (!known || inputs.length !== known.inputs.length || inputs.some((it, at) => it !== known.inputs[at]))
    known = { inputs, value: make(...inputs) };
  usedMemos.set(name, known);
  return known.value;
}

/** `value`, or while that is undefined, the last one under this name. */
export function kept(name, value) {
  const latest = value ?? memos.get(name)?.value;
  return memo(name, () => latest, latest);
}

/** Has the page described and patched again, soon. */
export const redraw = () => dispatchEvent(new Event("redraw"));

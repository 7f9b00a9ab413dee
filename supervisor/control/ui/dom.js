// Elements are only ever made here, where a string can only become a text node.

function fill(node, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  Object.assign(node.style, style);
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);
export const empty = (text) => html("p", { class: "empty" }, text);
export const badge = (word) => html("span", { class: "badge", "data-tone": word }, word);
export const swatch = (colour) => html("span", { class: "swatch", style: { background: colour } });
export const legend = (entries, ...more) =>
  html("div", { class: "legend" }, entries.map(({ name, colour }) => html("span", {}, swatch(colour), name)), ...more);

const shown = new WeakMap();

/** Leaves the parent alone if nothing has changed, so that a selection, the focus and the scroll position last. */
export function show(parent, ...children) {
  const markup = children.map((child) => child.outerHTML ?? child).join("");
  if (shown.get(parent) !== markup) parent.replaceChildren(...children);
  shown.set(parent, markup);
}

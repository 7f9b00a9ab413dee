// The only code that changes the page. Views describe elements with `h`, and `patch` makes the page match.
// Elements that stay are changed in place, so the focus, a selection, an open row and a scroll position all last.
// A string can only become a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

/** A child that is falsy is left out. One in a list that can change needs a `key` attribute. */
export const h = (tag, attributes, ...children) => ({ tag, attributes, children: keyed(children, "") });

/** Without a `key`, a child is known by its place in the call, whichever of its siblings are left out. */
function keyed(children, path) {
  return children.flatMap((child, index) => {
    if (!child) return [];
    if (Array.isArray(child)) return keyed(child, `${path}${index}.`);
    if (!child.tag) return [{ key: `${path}${index}`, text: String(child) }];
    return [{ ...child, key: JSON.stringify([path, child.attributes.key ?? index, child.tag]) }];
  });
}

export function patch(element, description) {
  patchChildren(element, description.children);
  patchAttributes(element, described.get(element)?.attributes ?? {}, description.attributes);
  described.set(element, description);
}

function patchChildren(parent, children) {
  const wanted = new Set(children.map(({ key }) => key));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = described.get(node)?.key;
    if (wanted.has(key) && !kept.has(key)) kept.set(key, node);
    else node.remove();
  }
  let place = parent.firstChild;
  for (const child of children) {
    const node = kept.get(child.key) ?? create(child, parent);
    kept.delete(child.key);
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    if (child.tag) patch(node, child);
    else if (node.data !== child.text) node.data = child.text;
    described.set(node, child);
  }
}

function create({ tag }, parent) {
  if (!tag) return document.createTextNode("");
  return document.createElementNS(tag === "svg" ? SVG : parent.namespaceURI, tag);
}

function patchAttributes(element, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    const value = after[name];
    if (name === "key" || value === before[name]) continue;
    const isChoice = element.matches("input, select") && ["value", "checked"].includes(name); // as attributes, defaults
    if (name.startsWith("on") || isChoice) element[name] = value;
    else if (name === "style")
      Object.assign(element.style, value); // the page's CSP forbids the attribute
    else if (value === undefined || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

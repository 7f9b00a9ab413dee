// Small pieces that several views use.

import { h } from "./dom.js";
import { unitColour } from "./format.js";

export const empty = (text) => h("p", { class: "empty" }, text);
export const quiet = (...text) => text.some(Boolean) && h("p", { class: "quiet" }, text);
export const badge = (word) => h("span", { class: "badge", "data-tone": word }, word);
const swatch = (colour) => h("span", { class: "swatch", style: { background: colour } });
export const unitName = (name) => h("span", { class: "name" }, swatch(unitColour(name)), name);
export const problem = (text) => text && h("p", { class: "problem", role: "alert" }, prose(text));

/** The daemon's sentences have commands and flags in backticks. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const legend = (entries) =>
  h(
    "div",
    { class: "legend" },
    entries.map(({ name, colour }) => h("span", {}, swatch(colour), name)),
  );

export const disclosure = (summary, ...content) => h("details", {}, h("summary", {}, summary), content);

/** With the `disabled` attribute, a button would lose the keyboard's focus as it is pressed. */
export function button(label, onclick, isDisabled = false, attributes = {}) {
  const state = isDisabled ? { "aria-disabled": true } : { onclick };
  return h("button", { type: "button", ...attributes, ...state }, label);
}

export function select(label, options, value, pick) {
  const attributes = { "aria-label": label, value, onchange: (event) => pick(event.target.value) };
  return h(
    "select",
    attributes,
    options.map(([key, text]) => h("option", { key, value: key }, text)),
  );
}

/** What `draw` makes of a source's reply. The page's banner says why there is none. */
export const whenLoaded = (source, draw) =>
  source.data ? draw(source.data) : empty(source.problem ? "Not available." : "Loading…");

export function catchUpButton(source, label, then) {
  const catchUp = () => {
    source.catchUp();
    then?.();
  };
  return button(label, catchUp, !source.isBehind);
}

// What each unit needs, and which fit on the GPUs together.

import { h } from "./dom.js";
import { MIB, count, size } from "./format.js";
import { empty, prose, quiet, unitName, whenLoaded } from "./parts.js";
import { plan as source } from "./sources.js";

export const plan = () => whenLoaded(source, (reply) => (reply.gpus.length ? draw(reply) : empty("No GPU was found.")));

function draw({ units, together, together_is_complete }) {
  const onGpus = units.filter(({ gpus }) => gpus.length);
  const names = new Set(onGpus.map(({ name }) => name));
  const sets = together.map((set) => set.filter((name) => names.has(name))).filter((set) => set.length > 1);
  const headings = h(
    "tr",
    {},
    ["Unit", "Needs", "Fits", "Largest context"].map((text) => h("th", {}, text)),
  );
  const setRow = (set) =>
    h(
      "li",
      {},
      set.map((name, index) => [index && " + ", unitName(name)]),
    );
  return h(
    "div",
    { class: "scrolls stack" },
    h("table", {}, h("thead", {}, headings), h("tbody", {}, onGpus.map(row))),
    onGpus.map(remark),
    sets.length
      ? [
          h("h3", {}, "These can be loaded together"),
          h("ul", {}, sets.map(setRow), !together_is_complete && h("li", {}, "and more")),
        ]
      : onGpus.length > 1 && h("p", {}, "No two units are known to fit together, so they take turns."),
  );
}

function row({ name, memory_bytes, source, fits, largest_context }) {
  const needs = memory_bytes === null ? "unknown" : `${source === "estimated" ? "~" : ""}${size(memory_bytes)}`;
  const verdict = fits !== null && h("span", { "data-tone": fits ? "ready" : "warning" }, fits ? "yes" : "no");
  const cells = [needs, verdict, largest_context && count(largest_context)].map((cell) => h("td", {}, cell));
  return h("tr", { key: name }, h("th", { scope: "row" }, unitName(name)), cells);
}

function remark({ name, fits, fits_itself, missing_bytes, flags, flags_offload, note }) {
  if (fits !== false) return note && quiet(`${name}: ${note}.`);
  return quiet(
    `${name} is ${size(Math.max(missing_bytes, MIB))} too large as written.`,
    fits_itself && prose(" The server keeps `--fit-target` free, and will leave part of it on the CPU."),
    flags && [
      " It would fit with ",
      h("code", {}, flags),
      flags_offload && ", which moves layers to the slower CPU",
      ".",
    ],
  );
}

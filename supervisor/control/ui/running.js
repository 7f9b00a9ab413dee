// The requests that are running or waiting.

import { Actions } from "./actions.js";
import { h } from "./dom.js";
import { counted, duration, joined } from "./format.js";
import { empty, quiet, unitName, whenLoaded } from "./parts.js";
import { running } from "./sources.js";

export const runningRequests = () =>
  whenLoaded(running, ({ requests }) =>
    requests.length ? h("ol", { class: "scrolls" }, requests.map(row)) : empty("No request is running or waiting."),
  );

function row(request) {
  const { id, unit, route, seconds, client, priority, prefill_fraction } = request;
  const actions = new Actions(`request ${id}`);
  const facts = h(
    "div",
    {},
    h("p", {}, unitName(unit), ` · ${duration(seconds)} · `, progress(request)),
    prefill_fraction !== null && h("progress", { value: prefill_fraction, "aria-label": "Prompt read" }),
    quiet(joined(client, route, priority !== "normal" && `${priority} priority`)),
  );
  const cancel = actions.button("Cancel", "DELETE", `requests/${id}`, { "aria-label": `Cancel request ${id}` });
  return h("li", { key: id }, h("div", { class: "row" }, facts, cancel), actions.failure());
}

function progress({ waiting_for, pauses, prefill_fraction, tokens }) {
  if (waiting_for) return h("span", { "data-tone": "warning" }, `${pauses ? "paused; " : ""}waits for ${waiting_for}`);
  if (prefill_fraction !== null) return `has read ${Math.round(100 * prefill_fraction)}% of its prompt`;
  return tokens ? `has written ${counted(tokens, "token")}` : "working";
}

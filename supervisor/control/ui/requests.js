// The requests that have ended: where each one's time went, or why it failed.

import { ORDERS, OUTCOMES, choices, choose, chooseAndRewind } from "./choices.js";
import { h } from "./dom.js";
import { count, counted, duration, joined, moment, percent, sentence, speed } from "./format.js";
import { button, catchUpButton, empty, legend, prose, quiet, select, unitName, whenLoaded } from "./parts.js";
import { PAGE_SIZE, requests } from "./sources.js";

const PHASES = Object.entries({
  queued: "waiting",
  loading: "loading",
  recovery: "after a crash",
  cache: "saving or restoring",
  prefill: "reading the prompt",
  generation: "writing",
}).map(([id, name]) => ({ id, name, colour: `var(--${id})` }));

const lengthOf = (request) => (request.end_time ?? request.start_time) - request.start_time;

export function pastRequests({ units }) {
  const names = new Set([...units.map(({ name }) => name), choices.unit].filter(Boolean));
  const unitOptions = [["", "All units"], ...[...names].map((name) => [name, name])];
  const picker = (label, choice, options) =>
    select(label, options, choices[choice], (value) => chooseAndRewind({ [choice]: value }));
  const pickers = [
    picker("Unit", "unit", unitOptions),
    picker("Outcome", "outcome", Object.entries(OUTCOMES)),
    picker("Order", "order", Object.entries(ORDERS)),
  ];
  const newer = choices.offset
    ? button("Show newer", () => chooseAndRewind({}))
    : catchUpButton(requests, "Show newer");
  return [h("div", { class: "buttons" }, pickers, newer), whenLoaded(requests, page)];
}

function page({ requests: rows, count: total, up_to }) {
  const { offset, unit, outcome } = choices;
  if (offset && !rows.length) return empty("The requests of this page have left the time range.");
  if (!total)
    return empty(unit || outcome !== "any" ? "No such requests in this range." : "No requests in this range.");
  const longest = Math.max(0.001, ...rows.map(lengthOf));
  const turnTo = (next) => () => choose({ offset: next, upTo: next && up_to });
  return [
    h(
      "div",
      { class: "row" },
      quiet(`${count(offset + 1)} to ${count(offset + rows.length)} of ${count(total)}`),
      h(
        "div",
        { class: "buttons" },
        button("Previous", turnTo(offset - PAGE_SIZE), !offset),
        button("Next", turnTo(offset + PAGE_SIZE), offset + PAGE_SIZE >= total),
      ),
    ),
    h(
      "ol",
      {},
      rows.map((request) => row(request, longest)),
    ),
    legend(PHASES),
  ];
}

function row(request, longest) {
  const { id, unit, start_time, failure, prompt_tokens, completion_tokens } = request;
  const length = lengthOf(request);
  const phases = PHASES.map((phase) => ({ ...phase, seconds: request[`${phase.id}_seconds`] })).filter(
    ({ seconds }) => seconds >= 0.001,
  );
  const part = ({ id, colour, seconds }) =>
    h("span", { "data-phase": id, style: { width: percent(seconds / length), background: colour } });
  const summary = h(
    "summary",
    { class: "request" },
    h("span", { class: "quiet" }, moment(start_time)),
    unitName(unit ?? "none"),
    h("span", { class: "bar", style: { width: `max(3px, ${percent(length / longest)})` } }, phases.map(part)),
    h("span", {}, duration(length)),
    h(
      "span",
      { class: "quiet" },
      joined(prompt_tokens && `${count(prompt_tokens)} in`, completion_tokens && `${count(completion_tokens)} out`),
    ),
    failure && h("span", { class: "failure", "data-tone": "error" }, prose(sentence(failure))),
  );
  return h("li", { key: id }, h("details", {}, summary, particulars(request, phases)));
}

function particulars(request, phases) {
  const {
    start_time,
    first_token_time,
    completion_tokens,
    generation_seconds,
    cached_tokens,
    waited_for,
    model,
    unit,
  } = request;
  const lines = [
    joined(...phases.map(({ name, seconds }) => `${name} ${duration(seconds)}`)),
    joined(
      waited_for && `waited for ${waited_for}`,
      first_token_time && `first token after ${duration(first_token_time - start_time)}`,
      first_token_time && completion_tokens > 1 && generation_seconds && speed(completion_tokens / generation_seconds),
      cached_tokens && `${counted(cached_tokens, "token")} from the cache`,
    ),
    joined(
      request.client,
      model && model !== unit && `asked for ${model}`,
      request.route,
      `HTTP ${request.status}`,
      request.error ?? (request.stop_reason && `stop reason: ${request.stop_reason}`),
    ),
  ];
  return lines.map((line) => quiet(line));
}

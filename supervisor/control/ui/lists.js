import { badge, empty, html, legend, swatch } from "./dom.js";
import { count, duration, joined, moment, unitColour } from "./format.js";

const PHASES = ["queued", "loading", "recovery", "prefill", "generation"].map((name) => ({
  name,
  colour: `var(--${name})`,
}));

const lengthOf = (request) => (request.end_time ?? request.start_time) - request.start_time;

function outcome({ status, prompt_tokens, completion_tokens }) {
  if (status >= 400) return html("span", { "data-tone": "error" }, status === 499 ? "client left" : `HTTP ${status}`);
  const tokens = joined(prompt_tokens && `${count(prompt_tokens)} in`, completion_tokens && `${count(completion_tokens)} out`);
  return html("span", { class: "quiet" }, tokens);
}

function requestRow(request, longest) {
  const length = lengthOf(request);
  const phases = PHASES.map((phase) => ({ ...phase, seconds: request[`${phase.name}_seconds`] })).filter(
    ({ seconds }) => seconds >= 0.001,
  );
  const breakdown = joined(
    ...phases.map(({ name, seconds }) => `${name} ${duration(seconds)}`),
    request.cached_tokens && `${count(request.cached_tokens)} tokens cached`,
    request.stop_reason && `stop reason: ${request.stop_reason}`,
    request.route,
  );
  const bar = html(
    "span",
    { class: "bar", style: { width: `max(3px, ${(100 * length) / longest}%)`, background: "var(--line)" } },
    phases.map(({ name, colour, seconds }) =>
      html("span", { "data-phase": name, style: { width: `${(100 * seconds) / length}%`, background: colour } }),
    ),
  );
  const summary = html(
    "summary",
    { class: "request", title: breakdown },
    html("span", { class: "quiet" }, moment(request.start_time)),
    html("span", { class: "clipped" }, swatch(unitColour(request.unit)), request.unit),
    bar,
    html("span", {}, duration(length)),
    outcome(request),
  );
  return html("details", {}, summary, html("p", { class: "quiet" }, breakdown));
}

export function requests(rows) {
  if (!rows.length) return [empty("No requests in this range.")];
  const longest = Math.max(0.001, ...rows.map(lengthOf));
  return [legend(PHASES), html("div", { class: "scrolls" }, rows.map((row) => requestRow(row, longest)))];
}

export function advice(findings) {
  if (!findings.length) return [empty("Nothing to improve.")];
  return findings.map(({ unit, severity, message, evidence, fix }) =>
    html(
      "div",
      { class: "finding" },
      html("h3", {}, badge(severity), " ", unit),
      html("p", {}, message),
      html("p", { class: "quiet" }, evidence),
      html("p", {}, html("b", {}, "Fix: "), fix),
    ),
  );
}

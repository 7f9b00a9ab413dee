import { control, unitPath } from "./api.js";
import { badge, empty, html, show, swatch } from "./dom.js";
import { count, duration, joined, size, speed, unitColour } from "./format.js";

const ACTIONS = [
  { action: "swap", label: "Swap in", disabledIn: ["ready"] },
  { action: "sleep", label: "Sleep", disabledIn: ["asleep", "stopped"] },
];

function describe(unit) {
  const { profile } = unit;
  const line = (attributes, ...parts) => joined(...parts) && html("p", attributes, joined(...parts));
  return html(
    "div",
    {},
    html("div", { class: "title" }, html("h3", {}, swatch(unitColour(unit.name)), unit.name), badge(unit.state)),
    line(
      profile.reduced ? { "data-tone": "warning" } : {},
      `${profile.name} profile`,
      profile.context && `${count(profile.context)} context`,
      unit.memory_bytes && size(unit.memory_bytes),
    ),
    line(
      { class: "quiet" },
      unit.why,
      `${duration(unit.seconds_in_state)} ago`,
      unit.tokens_per_second && speed(unit.tokens_per_second),
      unit.hold_seconds && `held for ${duration(unit.hold_seconds)}`,
    ),
    line(
      {},
      unit.in_flight && `${unit.in_flight} running`,
      unit.queued && `${unit.queued} waiting`,
      unit.waiting_for && `waiting for ${unit.waiting_for}`,
    ),
    line({ class: "quiet clipped" }, unit.last_line),
    line(
      { class: unit.state === "failed" ? "problem" : "quiet clipped", title: unit.last_error },
      unit.restarts && `${unit.restarts} ${unit.restarts === 1 ? "crash" : "crashes"}`,
      unit.last_error,
    ),
  );
}

/** A unit's panel is kept across polls, so that no button is replaced during a click. */
function makePanel(name, changed) {
  const facts = html("div", {});
  const problem = html("p", { class: "problem", role: "alert" });
  const pending = new Set();
  const buttons = ACTIONS.map(({ action, label }) => {
    const button = html("button", {}, label);
    button.addEventListener("click", async () => {
      pending.add(action);
      button.disabled = true;
      problem.textContent = "";
      await control(unitPath(name, action), "POST").catch((error) => (problem.textContent = error.message));
      pending.delete(action);
      changed();
    });
    return button;
  });
  return {
    element: html("article", { class: "panel unit" }, facts, problem, html("div", { class: "actions" }, buttons)),
    update(unit) {
      show(facts, describe(unit));
      ACTIONS.forEach(({ action, disabledIn }, index) => {
        buttons[index].disabled = pending.has(action) || disabledIn.includes(unit.state);
      });
    },
  };
}

let panels = [];
let names;

export function showUnits(parent, units, changed) {
  const current = JSON.stringify(units.map((unit) => unit.name));
  if (current !== names) {
    names = current;
    panels = units.map((unit) => makePanel(unit.name, changed));
    parent.replaceChildren(...(panels.length ? panels.map((each) => each.element) : [empty("The config has no units.")]));
  }
  units.forEach((unit, index) => panels[index].update(unit));
}

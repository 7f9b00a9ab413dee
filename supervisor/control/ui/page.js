// The whole page, as a function of the sources and the reader's choices.

import { Actions } from "./actions.js";
import { advice } from "./advice.js";
import { KeyNeeded, NoAdminKeys, NoAnswer, hasKey, keepKey } from "./api.js";
import { savedConversations } from "./cache.js";
import { RANGES, choices, chooseAndRewind } from "./choices.js";
import { connect } from "./connect.js";
import { h } from "./dom.js";
import { moment, sentence, unitColour } from "./format.js";
import { gpuMemory } from "./gpus.js";
import { log } from "./log.js";
import { problem, prose, quiet } from "./parts.js";
import { plan } from "./plan.js";
import { pastRequests } from "./requests.js";
import { runningRequests } from "./running.js";
import { SOURCES, status } from "./sources.js";
import { speeds } from "./speed.js";
import { units } from "./units.js";

const SECTIONS = [
  { id: "units", title: "Units", view: units, shape: "wide" },
  { id: "running", title: "Running now", view: runningRequests },
  { id: "connect", title: "Connect", view: connect },
  { id: "memory", title: "GPU memory", view: gpuMemory },
  { id: "plan", title: "What fits", view: plan },
  { id: "requests", title: "Requests", view: pastRequests },
  { id: "speed", title: "Speed", view: speeds },
  { id: "advice", title: "Advice", view: advice },
  { id: "cache", title: "Saved conversations", view: savedConversations },
  { id: "log", title: "Log", view: log, shape: "panel wide" },
];

export function page() {
  const title = h("h1", {}, h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }), "llama-supervisor");
  if (status.problem instanceof KeyNeeded) return h("div", {}, h("header", {}, title), login());
  if (status.problem instanceof NoAdminKeys) return h("div", {}, h("header", {}, title), noAdminKeys());
  status.data?.units.forEach(({ name }) => unitColour(name)); // in the config's order, whichever view asks first
  return h(
    "div",
    {},
    h("header", {}, title, status.data && [rangePicker(), navigation()]),
    banner(status.problem ? [troubleWithDaemon()] : troublesWithSections()),
    status.data && h("main", { class: status.problem ? "stale" : undefined }, reloadOffer(), SECTIONS.map(section)),
  );
}

function section({ id, title, view, shape = "panel" }) {
  return h("section", { id, class: shape, "aria-label": title, tabindex: -1 }, h("h2", {}, title), view(status.data));
}

const navigation = () =>
  h(
    "nav",
    {},
    SECTIONS.map(({ id, title }) => h("a", { href: `#${id}` }, title)),
  );

function rangePicker() {
  const option = ([range, label]) => {
    const state = { checked: choices.range === range, onchange: () => chooseAndRewind({ range }) };
    return h("label", {}, h("input", { type: "radio", name: "range", ...state }), label);
  };
  return h("fieldset", { id: "range", "aria-label": "Time range" }, Object.entries(RANGES).map(option));
}

const banner = (messages) =>
  messages.length &&
  h(
    "div",
    { class: "banner", role: "alert" },
    messages.map((message) => h("p", {}, prose(message))),
  );

/** Several sections may have the same one. Whether the daemon answers at all is left to the status. */
function troublesWithSections() {
  const problems = SOURCES.map(({ problem }) => problem).filter((problem) => problem && !(problem instanceof NoAnswer));
  return [...new Set(problems.map(({ message }) => sentence(message)))];
}

function troubleWithDaemon() {
  const { problem, answeredAt } = status;
  const what =
    problem instanceof NoAnswer ? "The daemon does not answer; check that it is running." : sentence(problem.message);
  return answeredAt ? `${what} What you see is from ${moment(answeredAt)}.` : what;
}

function reloadOffer() {
  const actions = new Actions("config", () => status.data.config_changed);
  const offer = h(
    "div",
    { class: "row" },
    h("p", {}, "The config has changed on disk."),
    actions.button("Reload", "POST", "reload"),
  );
  const failure = actions.failure();
  return status.data.config_changed && h("div", { id: "reload", class: "panel wide" }, offer, failure);
}

function login() {
  const onsubmit = (event) => {
    event.preventDefault();
    keepKey(event.target.elements.key.value.trim());
    event.target.reset();
    status.refresh();
  };
  return h(
    "form",
    { id: "login", class: "panel", onsubmit },
    h("h2", {}, "Admin key"),
    quiet(prose("One of `admin_keys` in the config. Only this tab keeps it.")),
    h("input", {
      name: "key",
      type: "password",
      "aria-label": "Admin key",
      autocomplete: "current-password",
      required: "",
    }),
    h("button", {}, "Open"),
    hasKey() && problem(status.problem.message),
  );
}

const noAdminKeys = () =>
  h(
    "div",
    { id: "login", class: "panel" },
    h("h2", {}, "This page needs an admin key, and the daemon has none"),
    h("p", {}, prose(sentence(status.problem.message))),
    quiet(prose("On the daemon's machine, `supervisorctl top` shows much the same, and needs no key.")),
  );

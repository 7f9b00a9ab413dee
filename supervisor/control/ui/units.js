// A card for each unit: its state, what is wrong with it, and its buttons.

import { Actions } from "./actions.js";
import { unitPath } from "./api.js";
import { choices, choose } from "./choices.js";
import { h } from "./dom.js";
import { capitalised, count, duration, joined, listed, moment, sentence, size, speed } from "./format.js";
import { badge, disclosure, empty, prose, quiet, unitName } from "./parts.js";
import { evictions, status } from "./sources.js";

const MOST_WITHOUT_SEARCH = 8;
const RUNNING = ["starting", "ready", "draining"];

export function units({ units }) {
  if (!units.length) return empty("The config has no units.");
  const canSearch = units.length > MOST_WITHOUT_SEARCH;
  const wanted = canSearch ? choices.search.trim().toLowerCase() : "";
  const found = units.filter(({ name, aliases, state }) =>
    [name, ...aliases, state].join("\n").toLowerCase().includes(wanted),
  );
  return [
    canSearch && searchBox(),
    h("div", { class: "cards" }, found.map(card)),
    !found.length && empty("No unit matches."),
  ];
}

function searchBox() {
  const label = "Find by name or state";
  const oninput = (event) => choose({ search: event.target.value });
  return h("input", { type: "search", "aria-label": label, placeholder: label, value: choices.search, oninput });
}

function card(unit) {
  const actions = new Actions(`unit ${unit.name}`, () => situationOf(unit.name));
  const action = (label, verb) => actions.button(label, "POST", unitPath(unit.name, verb));
  const isInANotice = ({ cause }) =>
    unit.notices.some((each) => each.severity === "error" && (each.cause ?? "config_error") === cause);
  return h(
    "article",
    { key: unit.name, class: "panel unit", "aria-label": unit.name },
    h(
      "div",
      { class: "facts" },
      h(
        "div",
        { class: "title" },
        h("h3", {}, unitName(unit.name)),
        badge(unit.state),
        quiet(`for ${duration(unit.seconds_in_state)}`),
      ),
      quiet(joined(capitalised(unit.why), ...figures(unit))),
      unit.waiting_for && h("p", { "data-tone": "warning" }, `Waits for ${unit.waiting_for}.`),
      unit.download && downloadBar(unit.download),
      unit.last_line && h("p", { class: "quiet clipped" }, unit.last_line),
      unit.notices.map((each) => notice(each, action)),
      actions.failure({ unless: isInANotice }),
    ),
    h("div", { class: "controls" }, buttons(unit, action), evictionWarning(unit), rarerButtons(unit, action)),
  );
}

function situationOf(name) {
  const unit = status.data.units.find((each) => each.name === name);
  return [unit?.state, unit?.why, unit?.pid, status.data.leases.map(({ id }) => id)];
}

function figures({ profile, memory_bytes, tokens_per_second, in_flight, queued, hold_seconds }) {
  return [
    profile.context && `${count(profile.context)} context`,
    memory_bytes && size(memory_bytes),
    tokens_per_second && speed(tokens_per_second),
    in_flight && `${in_flight} running`,
    queued && `${queued} waiting`,
    hold_seconds && `keeps its GPU for ${duration(hold_seconds)}`,
  ];
}

/** Builds of llama.cpp before 1.0 do not tell the total. */
const downloadBar = ({ done, total }) =>
  h("progress", { "aria-label": "Download", ...(total && { value: done / total }) });

function notice({ code, severity, text, advice, time, evidence }, action) {
  return h(
    "div",
    { key: code, class: "notice", "data-severity": severity },
    h("p", {}, prose(sentence(text)), time && h("span", { class: "quiet" }, ` ${moment(time)}`)),
    advice && quiet(prose(sentence(advice))),
    evidence.length && h("details", { open: true }, h("summary", {}, "Details"), h("pre", {}, evidence.join("\n"))),
    code === "reduced" && h("div", { class: "buttons" }, action("Reset", "reset")),
  );
}

function evictionWarning(unit) {
  const eviction = !RUNNING.includes(unit.state) && evictions.data?.evictions.find((each) => each.unit === unit.name);
  if (!eviction || unit.waiting_for || unit.notices.some(({ code }) => code === "missing_file")) return undefined;
  const { evicts, blocked_by } = eviction;
  const text = blocked_by
    ? `Loading it has to wait for ${blocked_by}.`
    : `Loading it takes the GPU from ${listed(evicts)}.`;
  return (blocked_by || evicts.length) && h("p", { class: "eviction", "data-tone": "warning" }, text);
}

function buttons({ name, kind, state }, action) {
  return h(
    "div",
    { class: "buttons" },
    RUNNING.includes(state) ? action("Sleep", "sleep") : action("Load", "start"),
    state === "draining" && action("End its work now", "sleep?force=true"),
    kind !== "rpc" && h("a", { href: `../upstream/${encodeURIComponent(name)}/`, target: "_blank" }, "Its own page"),
    h("a", { href: "#log", onclick: () => choose({ log: name }) }, "Log"),
  );
}

function rarerButtons({ state }, action) {
  return disclosure(
    "More",
    h(
      "div",
      { class: "buttons" },
      action("Restart", "restart"),
      action("Load alone", "swap"),
      action("Stop", "stop"),
      state === "failed" && action("Reset", "reset"),
    ),
    quiet("Load alone puts the others on its GPU to sleep, unless they are pinned."),
    quiet("Stop refuses its requests until you load it."),
  );
}

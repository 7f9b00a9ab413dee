// What the reader has chosen to see. It is kept in the address, so it lasts through a reload and can be linked to.

import { withQuery } from "./api.js";
import { changed } from "./changes.js";

export const RANGES = { "15m": "15 min", "1h": "1 h", "6h": "6 h", "24h": "24 h", "7d": "7 d" };
export const OUTCOMES = { any: "All requests", failed: "Failed", succeeded: "Succeeded" };
export const ORDERS = {
  newest: "Newest first",
  oldest: "Oldest first",
  longest: "Longest first",
  slowest_first_token: "Slowest to begin",
  slowest_generation: "Slowest to write",
};

const given = new URLSearchParams(location.search);
const oneOf = (name, options) => (Object.hasOwn(options, given.get(name)) ? given.get(name) : Object.keys(options)[0]);

export const choices = {
  range: oneOf("range", RANGES),
  outcome: oneOf("outcome", OUTCOMES),
  order: oneOf("order", ORDERS),
  unit: given.get("unit") ?? "",
  log: given.get("log") ?? "",
  search: given.get("search") ?? "",
  offset: 0,
  upTo: 0,
};

export function choose(changes) {
  Object.assign(choices, changes);
  const { offset, upTo, ...lasting } = choices;
  history.replaceState(null, "", withQuery("", lasting));
  changed();
}

/** For a choice that makes a different list of requests. */
export const chooseAndRewind = (changes) => choose({ ...changes, offset: 0, upTo: 0 });

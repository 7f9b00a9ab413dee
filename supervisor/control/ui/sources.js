// Everything that the page asks the daemon, and how often.

import { KeyNeeded, unitPath, withQuery } from "./api.js";
import { choices } from "./choices.js";
import { Source } from "./source.js";

export const PAGE_SIZE = 15;

export const status = new Source({
  path: () => "status",
  pause: () => (status.problem instanceof KeyNeeded ? 3600 : 2), // a proxy may ban a client for repeated 401s
  patience: 6,
});

/** A source that is polled only while the status is being answered. */
const afterStatus = (path, pause, isBeingRead) =>
  new Source({ path: () => Boolean(status.data) && !status.problem && path(), pause, isBeingRead });

/** A long range costs the daemon more, and changes less. */
const pauseForRange = (longest) => Math.min(Math.max(timeline.data?.step ?? 0, 3), longest);

const hasSelection = (element) => !getSelection().isCollapsed && getSelection().containsNode(element, true);

function isReadingRequests() {
  const list = document.querySelector("#requests ol");
  return list && (list.matches(":focus-within, :has([open])") || list.getBoundingClientRect().top < 0);
}

function isReadingLog() {
  const box = document.querySelector("#output");
  return box && (box.scrollTop < -10 || hasSelection(box)); // the box scrolls up from its end
}

/** Until the reader picks one, it is the unit that was most recently busy with something. */
export function unitOfLog() {
  const { units } = status.data;
  const liveliestFirst = units.toSorted((a, b) => !a.pid - !b.pid || a.seconds_in_state - b.seconds_in_state);
  return (units.find(({ name }) => name === choices.log) ?? liveliestFirst[0])?.name;
}

function pathOfRequests() {
  const { range: since, unit, outcome, order, offset, upTo } = choices;
  return withQuery("past-requests", { since, unit, outcome, order, offset, up_to: upTo, limit: PAGE_SIZE });
}

export const running = afterStatus(
  () => "requests",
  () => 1,
);
export const evictions = afterStatus(
  () => "evictions",
  () => 2,
);
export const timeline = afterStatus(
  () => `timeline?since=${choices.range}`,
  () => pauseForRange(60),
);
export const report = afterStatus(
  () => `report?since=${choices.range}`,
  () => pauseForRange(60),
);
export const requests = afterStatus(pathOfRequests, () => pauseForRange(15), isReadingRequests);
export const log = afterStatus(
  () => unitOfLog() && unitPath(unitOfLog(), "logs"),
  () => 3,
  isReadingLog,
);
export const cache = afterStatus(
  () => "cache",
  () => 10,
);
export const plan = afterStatus(
  () => "plan?polled=true",
  () => 30,
);
export const advice = afterStatus(
  () => "advice",
  () => 120,
);

export const SOURCES = [status, running, evictions, timeline, report, requests, log, cache, plan, advice];

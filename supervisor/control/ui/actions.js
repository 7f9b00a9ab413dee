// The buttons that change something in the daemon, and their errors.

import { control } from "./api.js";
import { changed } from "./changes.js";
import { h } from "./dom.js";
import { button, problem } from "./parts.js";
import { SOURCES, status } from "./sources.js";

/** A browser opens six connections to a host, and the polls need some. */
const MOST_AWAITED = 2;
const pending = new Map();
const failures = new Map();

/** An action on a unit goes on in the daemon, and the unit's card tells how it ends. */
function stopAwaitingOldest() {
  const onUnits = [...pending.values()].filter(({ path }) => path.startsWith("units/"));
  onUnits.slice(0, -MOST_AWAITED).forEach(({ request }) => request.abort());
}

/** The buttons for one thing, such as a unit, of which only the last failure is shown. */
export class Actions {
  /** A failure is forgotten once `situation()` has changed, since it then no longer tells how things stand. */
  constructor(subject, situation = () => "") {
    this.subject = subject;
    this.situation = () => JSON.stringify([Boolean(status.problem), situation()]);
  }

  button(label, method, path, attributes = {}) {
    const call = `${method} ${path}`;
    const isDisabled = pending.has(call) || Boolean(status.problem);
    return button(label, () => this.#perform(call, method, path), isDisabled, attributes);
  }

  async #perform(call, method, path) {
    const request = new AbortController();
    pending.set(call, { path, request });
    stopAwaitingOldest();
    failures.delete(this.subject);
    changed();
    const error = await control(path, { method, signal: request.signal }).then(
      () => undefined,
      (error) => error,
    );
    SOURCES.forEach((source) => source.refresh());
    await status.refresh();
    pending.delete(call);
    if (error && !request.signal.aborted) failures.set(this.subject, { error, situation: this.situation() });
    changed();
  }

  failure({ unless } = {}) {
    if (failures.get(this.subject)?.situation !== this.situation()) failures.delete(this.subject);
    const error = failures.get(this.subject)?.error;
    if (!error || unless?.(error)) return undefined;
    const dismiss = () => failures.delete(this.subject) && changed();
    return h("div", { class: "row" }, problem(error.message), button("Dismiss", dismiss));
  }
}

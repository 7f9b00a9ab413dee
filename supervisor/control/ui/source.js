import { control } from "./api.js";
import { changed } from "./changes.js";

/** One route of the control API, which is polled while the page is visible. */
export class Source {
  /** The reply to draw. It falls behind the latest one while somebody is reading it. */
  data;
  problem;
  answeredAt;
  #latest;
  #askedPath;
  #answeredPath;
  #request;
  #timer;

  /**
   * `path()` is falsy while there is nothing to ask. `pause()` gives the seconds between two polls, and `patience` is
   * the seconds after which no reply is a problem.
   */
  constructor({ path, pause, patience = 120, isBeingRead = () => false }) {
    Object.assign(this, { path, pause, patience, isBeingRead });
  }

  get isBehind() {
    return this.data !== this.#latest && JSON.stringify(this.data) !== JSON.stringify(this.#latest);
  }

  catchUp() {
    this.data = this.#latest;
    changed();
  }

  followPath() {
    if (this.path() !== this.#askedPath) this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    this.#request?.abort();
    const path = (this.#askedPath = this.path());
    if (!path || document.hidden) return;
    const { signal } = (this.#request = new AbortController());
    try {
      this.#take(await control(path, { signal: AbortSignal.any([signal, AbortSignal.timeout(this.patience * 1000)]) }));
    } catch (error) {
      if (signal.aborted) return;
      this.problem = error;
      if (path !== this.#answeredPath) this.data = this.#latest = undefined;
    }
    this.#timer = setTimeout(() => this.refresh(), this.pause() * 1000);
    changed();
  }

  #take(reply) {
    if (this.#answeredPath !== this.#askedPath || !this.isBeingRead()) this.data = reply;
    [this.#latest, this.#answeredPath] = [reply, this.#askedPath];
    [this.problem, this.answeredAt] = [undefined, Date.now() / 1000];
  }
}

export const MIB = 2 ** 20;
export const GIB = 2 ** 30;

export const count = (number) => Math.round(number).toLocaleString();
export const size = (bytes) => (bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`);
export const speed = (tokens) => `${tokens < 100 ? tokens.toFixed(1) : count(tokens)} tok/s`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export function clock(time, { seconds = false, day = false } = {}) {
  const parts = { hourCycle: "h23", hour: "2-digit", minute: "2-digit" };
  if (day) parts.weekday = "short";
  else if (seconds) parts.second = "2-digit";
  return new Date(time * 1000).toLocaleString([], parts);
}

export const moment = (time) => clock(time, { seconds: true, day: Date.now() / 1000 - time > 86400 });

const UNIT_COLOURS = 6;
const unitNumbers = new Map();

export function unitColour(name) {
  if (!unitNumbers.has(name)) unitNumbers.set(name, unitNumbers.size);
  return `var(--unit-${unitNumbers.get(name) % UNIT_COLOURS})`;
}

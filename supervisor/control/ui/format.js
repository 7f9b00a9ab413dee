export const MIB = 2 ** 20;
export const GIB = 2 ** 30;

export const count = (number) => Math.round(number).toLocaleString();
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const size = (bytes) => (bytes >= GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`);
export const speed = (tokens) => `${tokens < 100 ? tokens.toFixed(1) : count(tokens)} tok/s`;
export const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const listed = (names) => new Intl.ListFormat("en-GB").format(names);
export const capitalised = (text) => text.replace(/^[a-z]/, (first) => first.toUpperCase());
export const sentence = (text) => capitalised(text).replace(/[^.]$/, "$&.");
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${(seconds / 3600).toFixed(1)} h` : `${Math.round(seconds / 86400)} days`;
}

const TIME = { hourCycle: "h23", hour: "2-digit", minute: "2-digit" };
const DAY = { month: "short", day: "numeric" };
const formatter = (parts) => {
  const format = new Intl.DateTimeFormat([], parts);
  return (time) => format.format(time * 1000);
};
const isToday = (time) => new Date(time * 1000).toDateString() === new Date().toDateString();

export const [day, minute, second] = [DAY, TIME, { ...TIME, second: "2-digit" }].map(formatter);
export const moment = (time) => (isToday(time) ? second(time) : `${day(time)} ${minute(time)}`);

const GOLDEN_ANGLE = 137.5;
const unitNumbers = new Map();

/** Each new hue falls into the widest gap between the earlier ones, and those that come close differ in lightness. */
export function unitColour(name) {
  if (!unitNumbers.has(name)) unitNumbers.set(name, unitNumbers.size);
  const number = unitNumbers.get(name);
  return `oklch(${[0.62, 0.72, 0.54][number % 3]} 0.14 ${(255 + number * GOLDEN_ANGLE) % 360})`;
}

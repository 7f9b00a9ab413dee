// Axes over time. Every position is a percentage, so a chart fits any width without being measured.

import { h } from "./dom.js";
import { day, minute, percent, second } from "./format.js";

const MOST_TICKS = 4;
const TICK_SECONDS = [10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800];

export function roundStep(top) {
  const power = 10 ** Math.floor(Math.log10(top / 5));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= top / 5);
}

function multiples(step, from, to, offset = 0) {
  const values = [];
  for (let value = Math.ceil((from - offset) / step) * step + offset; value <= to; value += step) values.push(value);
  return values;
}

/** `draw(x, y)` gives the content. `x` of a time and `y` of a value are fractions of the chart, from its top left. */
export function chart({ title, timeline: { start, end }, top, step, label }, draw) {
  const x = (time) => Math.min(Math.max((time - start) / (end - start), 0), 1);
  const y = (value) => 1 - value / top;
  const tick = TICK_SECONDS.find((seconds) => (end - start) / seconds <= MOST_TICKS) ?? TICK_SECONDS.at(-1);
  const times = multiples(tick, start, end, new Date().getTimezoneOffset() * 60).filter((time) => x(time) < 0.92);
  const timeLabel = tick < 60 ? second : tick < 86400 ? minute : day;
  const rule = (value) => [
    h("line", { class: "rule", x1: 0, x2: "100%", y1: percent(y(value)), y2: percent(y(value)) }),
    h("text", { x: -6, y: percent(y(value)), dy: 4, "text-anchor": "end" }, label(value)),
  ];
  const labels = times.map((time) =>
    h("text", { x: percent(x(time)), y: "100%", dy: 16, "text-anchor": "middle" }, timeLabel(time)),
  );
  return h(
    "div",
    { class: "chart" },
    h("svg", { role: "img", "aria-label": title }, multiples(step, 0, top).map(rule), labels, draw(x, y)),
  );
}

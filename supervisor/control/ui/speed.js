// How fast each model is: typically, and over time.

import { chart, roundStep } from "./chart.js";
import { h } from "./dom.js";
import { count, counted, duration, joined, percent, speed, unitColour } from "./format.js";
import { empty, legend, quiet, whenLoaded } from "./parts.js";
import { report, timeline } from "./sources.js";

export const speeds = () => [
  whenLoaded(report, typicalSpeeds),
  timeline.data?.speeds.length && speedChart(timeline.data),
];

function typicalSpeeds({ groups }) {
  if (!groups.length) return empty("Nothing was generated in this range.");
  const row = ({ model, requests, errors, first_token_seconds: { p50: wait }, tokens_per_second: { p50: tokens } }) =>
    h(
      "li",
      { key: model },
      h("div", { class: "row" }, h("b", {}, model), tokens && h("span", { class: "figure" }, speed(tokens))),
      quiet(
        joined(
          counted(requests, "request"),
          errors && `${count(errors)} failed`,
          wait && `first token after ${duration(wait)}`,
        ),
      ),
    );
  return [quiet("The median for each model."), h("ul", { class: "scrolls" }, groups.map(row))];
}

function speedChart(timeline) {
  const fastest = Math.max(5, ...timeline.speeds.map((point) => point.tokens_per_second));
  const step = roundStep(fastest);
  const axis = { top: Math.ceil(fastest / step) * step, step, label: count };
  const dots = (x, y) =>
    timeline.speeds.map(({ time, unit, tokens_per_second }) =>
      h("circle", {
        cx: percent(x(time)),
        cy: percent(y(tokens_per_second)),
        r: 3.5,
        style: { fill: unitColour(unit) },
      }),
    );
  const units = [...new Set(timeline.speeds.map(({ unit }) => unit))];
  return [
    h("h3", {}, "Tokens a second over time"),
    chart({ title: "Generation speed by unit", timeline, ...axis }, dots),
    legend(units.map((name) => ({ name, colour: unitColour(name) }))),
  ];
}

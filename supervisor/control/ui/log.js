// What one unit's server has printed.

import { choices, choose } from "./choices.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { catchUpButton, empty, select, whenLoaded } from "./parts.js";
import { log as source, unitOfLog } from "./sources.js";

export function log({ units }) {
  if (!units.length) return empty("No output yet.");
  const picker = select(
    "Unit whose log is shown",
    units.map(({ name }) => [name, name]),
    unitOfLog(),
    (log) => choose({ log }),
  );
  const toEnd = () => document.getElementById("output").scrollTo(0, 0);
  return [
    h("div", { class: "buttons" }, picker, catchUpButton(source, "Show latest", toEnd)),
    whenLoaded(source, outputs),
  ];
}

function outputs({ lines, last_crash }) {
  const unit = unitOfLog();
  const stayWithUnit = () => choices.log !== unit && choose({ log: unit });
  const box = (id, label, text) =>
    h(
      "div",
      {
        id,
        key: `${id} ${unit}`,
        class: "output",
        role: "group",
        "aria-label": label,
        tabindex: 0,
        onscroll: stayWithUnit,
        onfocus: stayWithUnit,
      },
      h("pre", {}, text),
    );
  return [
    box("output", "Latest output", lines.join("\n") || "No output yet."),
    last_crash && [
      h("h3", {}, `Output before the last crash, at ${moment(last_crash.time)}`),
      box("crash-output", "Output before the last crash", last_crash.lines.join("\n")),
    ],
  ];
}

// The doctor's findings.

import { h } from "./dom.js";
import { badge, empty, prose, quiet, whenLoaded } from "./parts.js";
import { advice as source } from "./sources.js";

export const advice = () =>
  whenLoaded(source, ({ findings }) =>
    findings.length ? h("ul", { class: "scrolls" }, findings.map(finding)) : empty("Nothing to improve."),
  );

const finding = ({ unit, severity, message, evidence, fix }) =>
  h(
    "li",
    { class: "stack" },
    h("h3", {}, badge(severity), " ", unit),
    h("p", {}, prose(message)),
    quiet(evidence),
    h("p", {}, h("b", {}, "Fix: "), prose(fix)),
  );

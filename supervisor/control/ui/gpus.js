// Each GPU as it is now, its leases, and its history.

import { Actions } from "./actions.js";
import { withQuery } from "./api.js";
import { h } from "./dom.js";
import { duration, joined, moment, percent, size, sum } from "./format.js";
import { GLYPHS, memoryChart, sharesOf } from "./memory_chart.js";
import { disclosure, empty, legend, prose, quiet, unitName, whenLoaded } from "./parts.js";
import { status, timeline } from "./sources.js";

export function gpuMemory({ gpus, leases }) {
  const actions = new Actions("gpus", () => [
    status.data.leases.map(({ id }) => id),
    status.data.units.map(({ state }) => state),
  ]);
  return [
    gpus.length ? gpus.map((gpu) => usage(gpu, leases, actions)) : empty("No GPU was found."),
    h(
      "ul",
      { id: "leases" },
      leases.map((lease) => leaseRow(lease, actions)),
    ),
    h("div", { class: "buttons" }, actions.button("Sleep all units", "POST", "units/all/sleep")),
    actions.failure(),
    whenLoaded(timeline, history),
  ];
}

function usage(gpu, leases, actions) {
  const { index, name, total_bytes, free_bytes, temperature, throttled } = gpu;
  const granted = leases.filter((lease) => lease.gpu === index && lease.state === "granted");
  const promised = sum(granted.map((lease) => Math.max((lease.memory_bytes ?? total_bytes) - lease.used_bytes, 0)));
  const reserved = Math.min(promised, free_bytes);
  const shares = [
    ...sharesOf(gpu),
    ...(reserved ? [{ name: "reserved", memory_bytes: reserved, colour: "var(--reserved)" }] : []),
  ];
  const facts = joined(
    `GPU ${index}, ${name}`,
    `${size(total_bytes - free_bytes)} of ${size(total_bytes)} in use`,
    reserved && `${size(reserved)} reserved`,
    temperature !== null && `${temperature} °C`,
    throttled.length && `throttled: ${throttled.join(", ")}`,
  );
  const part = ({ colour, memory_bytes }) =>
    h("span", { style: { width: percent(memory_bytes / total_bytes), background: colour } });
  const lease = withQuery("leases", { gpu: index, ttl: "2h", note: "taken on the dashboard" });
  return h(
    "div",
    { key: index, class: "gpu" },
    h(
      "div",
      { class: "row" },
      h("p", {}, facts),
      !granted.some((lease) => lease.memory_bytes === null) && actions.button("Keep free for 2 h", "POST", lease),
    ),
    h("div", { class: "bar" }, shares.map(part)),
    legend(shares.map((share) => ({ ...share, name: `${share.name} ${size(share.memory_bytes)}` }))),
  );
}

function leaseRow({ id, gpu, memory_bytes, used_bytes, expires_in_seconds, note, program, waiting_for }, actions) {
  const room = `${memory_bytes === null ? "all" : size(memory_bytes)} of GPU ${gpu}`;
  const facts = joined(
    waiting_for && `waits for ${waiting_for}`,
    used_bytes && `uses ${size(used_bytes)}`,
    program
      ? "ends when that program leaves the GPU"
      : expires_in_seconds && `ends in ${duration(expires_in_seconds)} unless renewed`,
  );
  const text = h("div", {}, h("p", {}, h("b", {}, `Lease of ${room}`), note && `: ${note}`), quiet(joined(id, facts)));
  return h("li", { key: id, class: "row" }, text, !program && actions.button("End lease", "DELETE", `leases/${id}`));
}

function history(timeline) {
  const { gpus, marks } = timeline;
  const ofGpu = ({ index, points }) =>
    h("div", { key: index }, h("h3", {}, `GPU ${index} over time`), memoryChart(points, timeline));
  const row = ({ time, kind, unit, description }) =>
    h(
      "li",
      { key: `${time} ${unit}` },
      h("b", { class: kind }, `${GLYPHS[kind]} `),
      `${moment(time)} `,
      unitName(unit),
      " ",
      prose(description),
    );
  const list = h("ol", { id: "marks", class: "scrolls", tabindex: 0 }, marks.map(row));
  return [
    gpus.filter(({ points }) => points.some((point) => sharesOf(point).length)).map(ofGpu),
    marks.length && disclosure(`Crashes (${GLYPHS.crash}) and swaps (${GLYPHS.swap}); + marks several`, list),
  ];
}

// One GPU's memory over time, by holder, with the crashes and swaps.

import { chart, roundStep } from "./chart.js";
import { h } from "./dom.js";
import { GIB, MIB, percent, size, sum, unitColour } from "./format.js";
import { legend } from "./parts.js";

export const GLYPHS = { crash: "✕", swap: "⇄" };
const MAX_SAMPLE_GAP = 15; // a longer silence means that every unit slept, and nothing was measured
const LEAST_MARK_DISTANCE = 0.15; // of the chart's width, which is 200 px on a small phone
const KINDS = ["other", "outside", "lease", "unit"]; // from the bottom of the stack

/** Who holds the memory that is in use, each with a name and a colour for a legend. */
export function sharesOf({ total_bytes, free_bytes, holders }) {
  const unnamed = total_bytes - free_bytes - sum(holders.map((holder) => holder.memory_bytes));
  const rest = unnamed > MIB ? [{ name: "driver and other", kind: "other", memory_bytes: unnamed }] : [];
  return [...holders, ...rest].map(({ name, kind, memory_bytes }) => ({
    name: kind === "outside" ? `${name} (outside)` : name,
    kind,
    memory_bytes,
    colour: kind === "unit" ? unitColour(name) : `var(--${kind})`,
  }));
}

function holdersOf(points) {
  const holders = new Map();
  points.forEach((point, index) => {
    for (const share of sharesOf(point)) {
      const id = `${share.kind} ${share.name}`;
      if (!holders.has(id)) holders.set(id, { ...share, held: points.map(() => 0) });
      holders.get(id).held[index] += share.memory_bytes;
    }
  });
  return [...holders.values()].sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
}

function bands(holders, points, timeline, x, y) {
  const ends = points.map(({ time }, index) => {
    const next = points[index + 1]?.time ?? timeline.end;
    return next - time <= 2 * timeline.step + MAX_SAMPLE_GAP ? next : time + timeline.step;
  });
  const levels = points.map(() => 0);
  const paths = holders.map(({ colour, held }) => {
    const blocks = points.map(({ time }, index) => {
      const corners = [x(time), x(ends[index]), y(levels[index]), y((levels[index] += held[index]))];
      const [left, right, floor, ceiling] = corners.map((fraction) => (1000 * fraction).toFixed(1));
      return held[index] ? `M${left} ${floor}V${ceiling}H${right}V${floor}Z` : "";
    });
    return h("path", { d: blocks.join(""), style: { fill: colour } });
  });
  return h("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, paths);
}

/** Every mark has its line. Those too close for a label each share one, with a plus. */
function marks(newestFirst, x) {
  const groups = [];
  for (const mark of newestFirst) {
    if (groups.length && x(groups.at(-1)[0].time) - x(mark.time) < LEAST_MARK_DISTANCE) groups.at(-1).push(mark);
    else groups.push([mark]);
  }
  const line = ({ time, kind }) =>
    h("line", { class: `mark ${kind}`, x1: percent(x(time)), x2: percent(x(time)), y1: 0, y2: "100%" });
  const label = (group) => {
    const { kind } = group.find((mark) => mark.kind === "crash") ?? group[0];
    const text = group.length > 1 ? `${GLYPHS[kind]}+` : GLYPHS[kind];
    return h("text", { class: `mark ${kind}`, x: percent(x(group[0].time)), y: -5, "text-anchor": "middle" }, text);
  };
  return [newestFirst.map(line), groups.map(label)];
}

export function memoryChart(points, timeline) {
  const holders = holdersOf(points);
  const top = Math.max(MIB, ...points.map((point) => point.total_bytes));
  const [scale, suffix] = top >= 4 * GIB ? [GIB, "GiB"] : [MIB, "MiB"];
  const axis = { top, step: roundStep(top / scale) * scale, label: (bytes) => `${bytes / scale} ${suffix}` };
  const peaks = holders.map(({ name, colour, held }) => ({
    name: `${name}, up to ${size(Math.max(...held))}`,
    colour,
  }));
  const draw = (x, y) => [bands(holders, points, timeline, x, y), marks(timeline.marks, x)];
  return [chart({ title: "GPU memory by holder", timeline, ...axis }, draw), legend(peaks.toReversed())];
}

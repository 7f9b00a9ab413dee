import { empty, html, legend, svg } from "./dom.js";
import { GIB, MIB, clock, count, joined, moment, size, speed, unitColour } from "./format.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [210, 56, 8, 20, 22];
const TICK_SECONDS = [5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 345600];
const MAX_SAMPLE_GAP = 15; // a longer silence means that every unit slept, and nothing was measured
const GLYPHS = { crash: "✕", swap: "⇄" };
const KINDS = ["other", "outside", "lease", "unit"]; // from the bottom of the stack

function roundStep(top) {
  const power = 10 ** Math.floor(Math.log10(top / 5));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= top / 5);
}

function multiples(step, from, to, offset = 0) {
  const values = [];
  for (let value = Math.ceil((from - offset) / step) * step + offset; value <= to; value += step) values.push(value);
  return values;
}

/** Axes around what `draw(x, y)` returns. */
function chart({ title, width, timeline: { start, end }, top, step, label }, draw) {
  const x = (time) => +(LEFT + ((time - start) / (end - start)) * (width - LEFT - RIGHT)).toFixed(1);
  const y = (value) => +(HEIGHT - BOTTOM - (value / top) * (HEIGHT - TOP - BOTTOM)).toFixed(1);
  const tick = TICK_SECONDS.find((seconds) => x(start + seconds) - LEFT >= 72) ?? TICK_SECONDS.at(-1);
  const times = multiples(tick, start, end, new Date().getTimezoneOffset() * 60).filter((time) => x(time) < width - 28);
  const style = { seconds: tick < 60, day: end - start > 2 * 86400 };
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title },
    multiples(step, 0, top).flatMap((value) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    ]),
    times.map((time) => svg("text", { x: x(time), y: HEIGHT - 5, "text-anchor": "middle" }, clock(time, style))),
    draw(x, y),
  );
}

function sharesOf({ total_bytes, free_bytes, holders }) {
  const unnamed = holders.reduce((rest, holder) => rest - holder.memory_bytes, total_bytes - free_bytes);
  return unnamed > MIB ? [...holders, { name: "unattributed", kind: "other", memory_bytes: unnamed }] : holders;
}

function holdersOf(points) {
  const holders = new Map();
  points.forEach((point, index) => {
    for (const { name, kind, memory_bytes } of sharesOf(point)) {
      const id = `${kind} ${name}`;
      if (!holders.has(id)) {
        const colour = kind === "unit" ? unitColour(name) : `var(--${kind})`;
        holders.set(id, { name: kind === "outside" ? `${name} (outside)` : name, kind, colour, held: points.map(() => 0) });
      }
      holders.get(id).held[index] += memory_bytes;
    }
  });
  return [...holders.values()].sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
}

function drawMark({ time, kind, unit, text }, x) {
  return svg(
    "g",
    { class: `mark ${kind}` },
    svg("title", {}, joined(moment(time), unit, text)),
    svg("line", { x1: x(time), x2: x(time), y1: TOP - 3, y2: HEIGHT - BOTTOM }),
    svg("text", { x: x(time), y: TOP - 7, "text-anchor": "middle" }, GLYPHS[kind]),
  );
}

function memoryChart(points, timeline, width) {
  const holders = holdersOf(points);
  const top = Math.max(MIB, ...points.map((point) => point.total_bytes));
  const ends = points.map(({ time }, index) => {
    const next = points[index + 1]?.time ?? timeline.end;
    return next - time <= 2 * timeline.step + MAX_SAMPLE_GAP ? next : time + timeline.step;
  });
  const [scale, suffix] = top >= 4 * GIB ? [GIB, "GiB"] : [MIB, "MiB"];
  const axis = { top, step: roundStep(top / scale) * scale, label: (bytes) => `${bytes / scale} ${suffix}` };
  const drawing = chart({ title: "GPU memory by holder", width, timeline, ...axis }, (x, y) => {
    const levels = points.map(() => 0);
    const bands = holders.map(({ colour, held }) => {
      const blocks = points.map(({ time }, index) => {
        const [floor, ceiling] = [y(levels[index]), y((levels[index] += held[index]))];
        return held[index] ? `M${x(time)} ${floor}V${ceiling}H${x(ends[index])}V${floor}Z` : "";
      });
      return svg("path", { d: blocks.join(""), opacity: 0.85, style: { fill: colour } });
    });
    const tips = points.map(({ time }, index) => {
      const lines = holders.filter(({ held }) => held[index]).map(({ name, held }) => `${name}: ${size(held[index])}`);
      const area = { x: x(time), width: x(ends[index]) - x(time), y: TOP, height: y(0) - TOP, fill: "transparent" };
      return svg("rect", area, svg("title", {}, [moment(time), ...lines].join("\n")));
    });
    return [...bands, ...tips, ...timeline.marks.map((mark) => drawMark(mark, x))];
  });
  const glyphs = Object.entries(GLYPHS).map(([kind, glyph]) => html("span", {}, html("b", { class: kind }, glyph), ` ${kind}`));
  return [drawing, legend(holders.toReversed(), glyphs)];
}

function describeGpu(gpu) {
  return joined(
    gpu.name,
    `${size(gpu.total_bytes - gpu.free_bytes)} of ${size(gpu.total_bytes)} in use`,
    gpu.temperature !== null && `${gpu.temperature} °C`,
    gpu.throttled.length && `throttled: ${gpu.throttled.join(", ")}`,
  );
}

export function memory(timeline, gpus, width) {
  const indexes = [...new Set([...gpus, ...timeline.gpus].map(({ index }) => index))];
  if (!indexes.length) return [empty("No GPU was found.")];
  return indexes.map((index) => {
    const [gpu, history] = [gpus, timeline.gpus].map((list) => list.find((each) => each.index === index));
    return html(
      "div",
      { class: "gpu" },
      html("p", { class: "quiet" }, gpu ? describeGpu(gpu) : `GPU ${index}`),
      history ? memoryChart(history.points, timeline, width) : empty("Memory is recorded while a unit is awake."),
    );
  });
}

export function speeds(timeline, width) {
  if (!timeline.speeds.length) return [empty("Nothing was generated in this range.")];
  const fastest = Math.max(5, ...timeline.speeds.map((point) => point.tokens_per_second));
  const step = roundStep(fastest);
  const axis = { top: Math.ceil(fastest / step) * step, step, label: count };
  const dots = (x, y) =>
    timeline.speeds.map(({ time, unit, tokens_per_second }) =>
      svg(
        "circle",
        { cx: x(time), cy: y(tokens_per_second), r: 3.5, opacity: 0.85, style: { fill: unitColour(unit) } },
        svg("title", {}, joined(moment(time), unit, speed(tokens_per_second))),
      ),
    );
  const units = [...new Set(timeline.speeds.map(({ unit }) => unit))];
  return [
    chart({ title: "Generation speed by unit", width, timeline, ...axis }, dots),
    legend(units.map((name) => ({ name, colour: unitColour(name) }))),
  ];
}

// The conversations that are saved on disk.

import { h } from "./dom.js";
import { counted, duration, joined, moment, size } from "./format.js";
import { disclosure, empty, quiet, unitName, whenLoaded } from "./parts.js";
import { cache } from "./sources.js";

export const savedConversations = () =>
  whenLoaded(cache, ({ units, size_bytes, size_limit_bytes }) =>
    units.length
      ? [
          quiet(`${size(size_bytes)} of ${size(size_limit_bytes)} on disk`),
          h("ul", { class: "scrolls" }, units.map(ofUnit)),
        ]
      : empty("None yet. A long conversation is saved once it is idle, so that it is not read again after a swap."),
  );

function ofUnit({ unit, size_bytes, restores, seconds_saved, saving_is_off, conversations }) {
  const facts = joined(
    counted(conversations.length, "conversation"),
    size(size_bytes),
    restores && `${counted(restores, "restore")}${seconds_saved > 0 ? ` saved ${duration(seconds_saved)}` : ""}`,
    saving_is_off && "saving is off",
  );
  const row = ({ tokens, size_bytes, client, used_time }) =>
    quiet(joined(moment(used_time), counted(tokens, "token"), size(size_bytes), client));
  return h("li", { key: unit }, disclosure([unitName(unit ?? "a removed unit"), `: ${facts}`], conversations.map(row)));
}

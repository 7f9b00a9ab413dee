// What a client needs: the address, the names that it can give as `model`, and an example.

import { h } from "./dom.js";
import { listed } from "./format.js";
import { button, prose, quiet } from "./parts.js";

const CHAT_KINDS = ["llama", "remote"];

const shellWord = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const code = (name) => h("code", { class: "chip" }, name);

export function connect({ units, pools, needs_key, default_model }) {
  const address = new URL("../v1", location.href).href; // as this browser reaches it, through any proxy
  const canChat = ({ kind, notices }) =>
    CHAT_KINDS.includes(kind) && notices.every(({ severity }) => severity !== "error");
  const model = default_model ?? units.find(canChat)?.name;
  return [
    h("p", {}, "Give a client the address ", code(address), " and one of these as its ", h("code", {}, "model"), ":"),
    h("ul", { class: "scrolls names" }, units.map(unitNames), pools.map(poolName)),
    model && example(address, model, needs_key),
    quiet(prose("For a coding agent's settings, run `supervisorctl connect claude`, `codex` or `opencode`.")),
  ];
}

const unitNames = ({ name, aliases }) =>
  h(
    "li",
    { key: name },
    code(name),
    aliases.map((alias) => [" or ", code(alias)]),
  );

function poolName({ name, units, prefer, priority }) {
  const choice = prefer === "loaded" ? "one that is loaded, if any is" : "the first that can serve";
  const urgency = priority === "normal" ? "" : `, at ${priority} priority`;
  return h("li", { key: name }, code(name), ` is a pool of ${listed(units)}: it takes ${choice}${urgency}`);
}

function example(address, model, needsKey) {
  const body = JSON.stringify({ model, max_tokens: 100, messages: [{ role: "user", content: "Hello" }] });
  const words = [
    `curl ${shellWord(`${address}/chat/completions`)}`,
    needsKey && `-H "Authorization: Bearer $LLAMA_API_KEY"`,
    "-H 'Content-Type: application/json'",
    `-d ${shellWord(body)}`,
  ];
  return [
    h("pre", { id: "example" }, words.filter(Boolean).join(" \\\n  ")),
    h("div", { class: "buttons" }, button("Copy", copyExample)),
  ];
}

/** A page that came over plain HTTP from another machine has no navigator.clipboard. */
function copyExample() {
  getSelection().selectAllChildren(document.getElementById("example"));
  document.execCommand("copy");
}

// Calls of the control API.

const KEY = "llama-supervisor key";

export class NoAnswer extends Error {}
export class KeyNeeded extends Error {}
/** The daemon has keys, but none that admits this page. */
export class NoAdminKeys extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY, key);
export const unitPath = (name, action) => `units/${encodeURIComponent(name)}/${action}`;

export function withQuery(path, parameters) {
  return `${path}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;
}

// fetch sends one byte for each character of a header, and the daemon expects UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function control(path, { method = "GET", signal } = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${asBytes(sessionStorage.getItem(KEY))}` } : {};
  let reply, body;
  try {
    // With credentials, the browser would answer a 401 with a password prompt of its own.
    reply = await fetch(`../control/${path}`, { method, headers, signal, credentials: "omit" });
    body = await reply.json(); // a proxy's own error page is not JSON
  } catch {
    throw new NoAnswer("The daemon did not answer.");
  }
  if (reply.ok) return body;
  const { code, message = `the reply was HTTP ${reply.status}` } = body.error ?? {};
  if (reply.headers.has("X-Supervisor-No-Admin-Keys")) throw new NoAdminKeys(message);
  if (code === "invalid_api_key") throw new KeyNeeded("That key is not valid.");
  if (code === "admin_key_needed") throw new KeyNeeded("That key is for inference only.");
  throw new Error(message, { cause: code });
}

const KEY = "llama-supervisor key";

export class KeyNeeded extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY, key);
export const unitPath = (name, action) => `units/${encodeURIComponent(name)}/${action}`;

// fetch sends one byte for each character of a header, and the daemon expects UTF-8.
const asBytes = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export async function control(path, method = "GET") {
  const headers = hasKey() ? { Authorization: `Bearer ${asBytes(sessionStorage.getItem(KEY))}` } : {};
  // With credentials, the browser would answer a 401 with a password prompt of its own.
  const reply = await fetch(`../control/${path}`, { method, headers, credentials: "omit" }).catch(() => {
    throw new Error("The daemon does not answer.");
  });
  if (reply.ok) return reply.json();
  const { error } = await reply.json().catch(() => ({ error: { message: `The reply was HTTP ${reply.status}.` } }));
  if (error.code === "invalid_api_key") throw new KeyNeeded("That key is not valid.");
  if (error.code === "admin_key_needed") throw new KeyNeeded("That key is for inference only.");
  throw new Error(error.message);
}

// The API key, and the dialog that asks for it.

import { ask, byId } from "./dom.js";
import { thisTab } from "./storage.js";

let key = thisTab.get("key") ?? "";

export function keyHeaders() {
  // A header holds bytes, and the server compares the key's UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

/** Resolves to whether a key was given. */
export async function askForKey() {
  const dialog = byId("key-dialog");
  if (!dialog.open) {
    byId("key-problem").hidden = !key;
    byId("key").value = "";
  }
  if (!(await ask(dialog))) return false;
  key = byId("key").value.trim();
  thisTab.set("key", key);
  return true;
}

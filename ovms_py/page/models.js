// The model picker.

import { byId, button } from "./dom.js";
import { listModels } from "./server.js";
import { lasting } from "./storage.js";

const POLL_INTERVAL = 3000; // milliseconds
const picker = byId("model");
const notice = byId("notice");

picker.onchange = () => lasting.set("model", picker.value);

export async function chosenModel() {
  if (!picker.value) await fillPicker();
  return picker.value;
}

/** Models come and go, and so does the server. */
export async function watchModels() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL));
    if (!document.hidden && !byId("key-dialog").open) await refreshModels({ isPoll: true });
  }
}

export async function refreshModels(options) {
  try {
    await fillPicker(options);
  } catch (error) {
    if (!notice.hidden && notice.firstChild.textContent === error.message) return; // or it would be read out again
    const retry = button("Try again", "", () => refreshModels());
    notice.replaceChildren(error.message, retry);
    notice.hidden = false;
  }
}

async function fillPicker(options) {
  const names = await listModels(options);
  const chosen = picker.value || lasting.get("model");
  const shown = [...picker.options].map((option) => option.value);
  if (JSON.stringify(names) !== JSON.stringify(shown)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  if (!names.length) throw new Error("This server has no models. Add one to its configuration.");
  notice.hidden = true;
}

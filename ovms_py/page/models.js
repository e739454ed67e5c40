// The model picker.

import { byId, button } from "./dom.js";
import { listModels } from "./server.js";
import { lasting } from "./storage.js";

const picker = byId("model");
const notice = byId("notice");

picker.onchange = () => lasting.set("model", picker.value);

export async function chosenModel() {
  if (!picker.value) await fillPicker();
  return picker.value;
}

/** Reads the list again, since models come and go while the server runs. */
export async function refreshModels() {
  try {
    await fillPicker();
  } catch (error) {
    notice.replaceChildren(error.message, button("Try again", "", refreshModels));
    notice.hidden = false;
  }
}

async function fillPicker() {
  const names = await listModels();
  const chosen = picker.value || lasting.get("model");
  picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  if (!names.length) throw new Error("This server has no models. Add one to its configuration.");
  notice.hidden = true;
}

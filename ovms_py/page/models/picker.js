// The model to chat with.

import { changed } from "../changes.js";
import { byId } from "../dom.js";
import { get } from "../server.js";
import { lasting, thisTab } from "../storage.js";

const picker = byId("model");
let models = []; // as /v1/models lists them

picker.onchange = () => pick(picker.value);

export const modelsOf = (mode) => models.filter((model) => model.mode === mode);

export const chatModels = () => modelsOf("chat");

export const pickedModel = () => models.find((model) => model.id === picker.value);

export const takesPictures = (model) => model.architecture.input_modalities.includes("image");

/** Each tab keeps its own model, and a new tab starts on the one that was picked last. */
export function pick(name) {
  picker.value = name;
  for (const store of [thisTab, lasting]) store.set("model", name);
  changed();
}

export async function chosenModel() {
  if (!picker.value) await fillPicker();
  if (!picker.value) throw new Error("This server has no model to chat with.");
  return pickedModel();
}

export async function fillPicker(options) {
  models = (await get("v1/models", options)).data;
  const names = chatModels().map((model) => model.id);
  const chosen = [picker.value, thisTab.get("model"), lasting.get("model")].find((name) => names.includes(name));
  const shown = [...picker.options].map((option) => option.value);
  if (JSON.stringify(names) !== JSON.stringify(shown)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  changed();
}

// The view of the models: what is stored and loaded, and what may be done with it.

import { byId, byteSize, count, setText } from "../dom.js";
import { get } from "../server.js";
import { showPulling } from "./pull.js";
import { Row } from "./row.js";

const list = byId("stored");
const rows = new Map(); // by name. They are updated in place, so that a poll does not take the focus away
let permissions = null;
let latest = 0;

export async function fillList(options) {
  const turn = ++latest;
  const { models } = await get("v1/stored", options);
  const names = models.map((model) => model.name).sort(new Intl.Collator("en").compare);
  const hasChanged = JSON.stringify(names) !== JSON.stringify([...rows.keys()]);
  // Telling what may be deleted reads each model's folder, so a poll asks only if the list has changed.
  if (hasChanged || !permissions || !options?.isPoll) permissions = await get("api/permissions", options);
  if (turn !== latest) return; // a later answer has overtaken this one
  if (hasChanged) setRows(names);
  for (const model of models) {
    const deletion = Object.hasOwn(permissions.delete, model.name) ? permissions.delete[model.name] : {};
    // A reason that holds for the whole server is given once, above the list.
    rows.get(model.name).update(model, deletion.allowed, permissions.pull.allowed ? deletion.reason : null);
  }
  setText(byId("stored-summary"), summary(models));
  await showPulling(permissions.pull, names);
}

function setRows(names) {
  const [known, focused] = [new Map(rows), document.activeElement];
  rows.clear();
  for (const name of names) rows.set(name, known.get(name) ?? new Row(name));
  list.replaceChildren(...[...rows.values()].map((row) => row.node));
  if (focused !== document.activeElement) (focused.isConnected ? focused : byId("models")).focus();
}

function summary(models) {
  if (!models.length) return "No model is stored yet.";
  // The names of one model share its worker.
  const loaded = new Map(models.filter((model) => model.loaded).map(({ loaded }) => [loaded.name, loaded]));
  const memory = [...loaded.values()].reduce((sum, model) => sum + model.memory_bytes, 0);
  const inMemory = loaded.size ? `${loaded.size} loaded, in ${byteSize(memory)} of memory` : "none loaded";
  return `${count(models.length, "model")}, ${inMemory}. A model loads when it is asked something.`;
}

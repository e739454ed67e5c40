// Models come and go, and so does the server. This keeps the picker and the list up to date.

import { button, byId } from "../dom.js";
import { fillList } from "./list.js";
import { chatModels, fillPicker } from "./picker.js";

const POLL_INTERVAL = 3000; // milliseconds
const notice = byId("notice");

export async function watchModels() {
  // A server's first visitor is led to get a model.
  if ((await refreshModels()) && !chatModels().length) byId("get-model").click();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL));
    if (!document.hidden && !byId("key-dialog").open) await refreshModels({ isPoll: true });
  }
}

/** Resolves to whether the server answered. */
export async function refreshModels(options) {
  try {
    await fillPicker(options);
    if (document.body.dataset.view === "models") await fillList(options);
  } catch (error) {
    showNotice(error.message);
    return false;
  }
  notice.hidden = true;
  byId("no-model").hidden = chatModels().length > 0;
  return true;
}

function showNotice(text) {
  if (!notice.hidden && notice.firstChild.textContent === text) return; // or it would be read out again
  const retry = button("Try again", "", () => refreshModels());
  notice.replaceChildren(text, retry);
  notice.hidden = false;
}

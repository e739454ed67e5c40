// The message that is being written: its text, typed or dictated, and the images that came by button, paste or drop.

import { changed } from "../changes.js";
import { button, byId, element } from "../dom.js";
import { showView } from "../views.js";
import { readPicture } from "./pictures.js";

const message = byId("message");
const chooser = byId("chooser");

let pictures = []; // in memory alone: one photo would fill the browser's storage
let isDictated = false;
let reading = Promise.resolve();

export function startDraft() {
  byId("attach").onclick = () => chooser.click();
  chooser.onchange = () => {
    attach([...chooser.files]);
    chooser.value = ""; // so that the same file can be chosen again
  };
  message.addEventListener("input", () => (isDictated &&= Boolean(message.value)));
  document.addEventListener("paste", onPaste);
  document.addEventListener("dragover", (event) => whenFiles(event, () => showDropping(true)));
  document.addEventListener("dragleave", () => showDropping(false));
  document.addEventListener("drop", (event) => whenFiles(event, () => attach([...event.dataTransfer.files])));
}

export const countAttached = () => pictures.length;

/** Resolves once the images that were added have been read. */
export const whenRead = () => reading;

/** Puts the words where typing would. */
export function addDictated(words) {
  const { value, selectionStart: start, selectionEnd: end } = message;
  const space = (neighbour) => (neighbour?.trim() ? " " : "");
  message.setRangeText(`${space(value[start - 1])}${words}${space(value[end])}`, start, end, "end");
  message.focus();
  isDictated = true;
}

/** Empties the draft, and gives what it held, or null if that is nothing. */
export function takeDraft() {
  if (!message.value.trim() && !pictures.length) return null;
  const draft = { text: message.value, pictures, isDictated };
  message.value = "";
  isDictated = false;
  setPictures([]);
  return draft;
}

/** Puts a draft back, before whatever has been written since. */
export function restoreDraft(draft) {
  message.value = [draft.text, message.value].filter(Boolean).join("\n\n");
  isDictated ||= draft.isDictated;
  setPictures([...draft.pictures, ...pictures]);
}

/** `remedies` are buttons. */
export function showProblem(text, ...remedies) {
  const problem = byId("draft-problem");
  problem.replaceChildren(element("p", {}, text), element("div", { className: "actions" }, ...remedies));
  problem.hidden = !text;
}

function onPaste(event) {
  const { files, types } = event.clipboardData;
  // Cells or paragraphs from an office program come with a picture of themselves.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
}

function whenFiles(event, act) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault(); // or the browser would leave the conversation to show the file
  act();
}

function showDropping(isDropping) {
  byId("composer").classList.toggle("dropping", isDropping);
}

function attach(files) {
  showDropping(false);
  showView("chat");
  message.focus();
  reading = reading.then(async () => {
    const problems = [];
    for (const file of files) {
      await readPicture(file).then(
        (picture) => setPictures([...pictures, picture]),
        (error) => problems.push(error.message),
      );
    }
    showProblem(problems.join(" "));
  });
}

function setPictures(all) {
  pictures = all;
  byId("attached").replaceChildren(...all.map(removable));
  changed();
}

function removable(picture) {
  const remove = button("×", "", () => {
    setPictures(pictures.filter((other) => other !== picture));
    message.focus();
  });
  remove.ariaLabel = `Remove ${picture.name}`;
  return element("li", {}, picture.preview, remove);
}

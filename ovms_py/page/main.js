// Connects the page's controls to the chat.

import { onChange } from "./changes.js";
import * as chat from "./chat/chat.js";
import { startDraft } from "./chat/draft.js";
import { showHint } from "./chat/hints.js";
import { button, byId, onEnter } from "./dom.js";
import { refreshModels, watchModels } from "./models/watch.js";
import { EXAMPLES } from "./setup/examples.js";
import { startSetup } from "./setup/setup.js";
import { lend, takeBackLent } from "./setup/tools.js";
import { showChoices } from "./speech/choices.js";
import { cancelDictation, finishDictation, toggleDictation } from "./speech/dictation.js";
import { stopReading } from "./speech/reading.js";
import { showView } from "./views.js";

const message = byId("message");

function suggestion(example) {
  return button(example.question, "", () => {
    lend(example);
    chat.say({ text: example.question });
  });
}

function newChat() {
  chat.clear();
  takeBackLent();
  showView("chat");
  message.focus();
}

async function send() {
  if (await finishDictation()) chat.sendDraft();
}

onEnter(message, send);
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
// Send and Stop take each other's place, so the second half of a double click on one lands on the other.
byId("send").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
byId("stop").onclick = (event) => {
  if (event.detail < 2) chat.stop();
};
byId("microphone").onclick = toggleDictation;
byId("finish-dictation").onclick = finishDictation;
byId("cancel-dictation").onclick = cancelDictation;
byId("stop-reading").onclick = stopReading;
byId("new-chat").onclick = newChat;
byId("suggestions").append(...EXAMPLES.map(suggestion));
byId("get-model").onclick = () => {
  showView("models");
  byId("models").focus();
};
byId("models").addEventListener("show", () => refreshModels());
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || byId("delete-dialog").open) return;
  if (!cancelDictation()) chat.stop();
});

onChange(showHint);
onChange(showChoices);
startSetup();
startDraft();
newChat();
watchModels();

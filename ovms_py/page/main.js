// Connects the page's controls to the chat.

import * as chat from "./chat.js";
import { button, byId, onEnter } from "./dom.js";
import { startDraft, takeDraft, whenRead } from "./draft.js";
import { EXAMPLES } from "./examples.js";
import { refreshModels, watchModels } from "./models.js";
import { startSetup } from "./setup.js";
import { offer } from "./tools.js";
import { showView } from "./views.js";

const message = byId("message");

async function send() {
  await whenRead();
  const draft = chat.isRunning() ? null : takeDraft();
  if (draft) chat.say(draft);
}

function suggestion(example) {
  return button(example.question, "", () => {
    offer(example);
    chat.say({ text: example.question });
  });
}

function newChat() {
  chat.clear();
  showView("chat");
  message.focus();
  refreshModels();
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
byId("new-chat").onclick = newChat;
byId("suggestions").append(...EXAMPLES.map(suggestion));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) chat.stop();
});

startSetup();
startDraft();
newChat();
watchModels();

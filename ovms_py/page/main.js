// Connects the page's controls to the chat.

import * as chat from "./chat.js";
import { button, byId, onEnter } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { refreshModels } from "./models.js";
import { startSetup } from "./setup.js";
import { offer } from "./tools.js";
import { showView } from "./views.js";

const message = byId("message");

function send() {
  if (chat.isRunning() || !message.value.trim()) return;
  chat.say(message.value);
  message.value = "";
}

function suggestion(example) {
  return button(example.question, "", () => {
    offer(example);
    chat.say(example.question);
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
byId("stop").onclick = (event) => {
  if (event.detail < 2) chat.stop(); // the second half of a double click on Send lands here
};
byId("new-chat").onclick = newChat;
byId("suggestions").append(...EXAMPLES.map(suggestion));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) chat.stop();
});

startSetup();
newChat();

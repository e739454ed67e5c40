// Which view is shown. A wide screen has the tools and the inspector beside the chat, and no buttons for them.

import { byId } from "./dom.js";

const buttons = [...byId("views").querySelectorAll("button")];

export function showView(name) {
  const isNew = document.body.dataset.view !== name;
  document.body.dataset.view = name;
  markButtons();
  if (isNew) byId(name).dispatchEvent(new Event("show"));
}

function markButtons() {
  const own = buttons.find((button) => button.value === document.body.dataset.view && button.checkVisibility());
  for (const button of buttons) button.ariaPressed = String(button === (own ?? buttons[0]));
}

for (const button of buttons) button.onclick = () => showView(button.value);
addEventListener("resize", markButtons);

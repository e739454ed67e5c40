// Which column a narrow screen shows.

import { byId } from "./dom.js";

const buttons = byId("views").querySelectorAll("button");

export function showView(name) {
  document.body.dataset.view = name;
  for (const button of buttons) button.ariaPressed = String(button.value === name);
}

for (const button of buttons) button.onclick = () => showView(button.value);

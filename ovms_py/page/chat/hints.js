// What a user should know before sending a picture.

import { byId, count, setText } from "../dom.js";
import { chatModels, pickedModel, takesPictures } from "../models/picker.js";
import { countTools } from "../setup/tools.js";
import { countPictures } from "./chat.js";
import { countAttached } from "./draft.js";

export function showHint() {
  setText(byId("hint"), hint(pickedModel()));
}

function hint(model) {
  const [attached, earlier, tools] = [countAttached(), countPictures(), countTools()];
  if (!model || !(attached || earlier)) return "";
  if (takesPictures(model)) {
    if (!attached || !tools) return "";
    return `This goes with ${count(tools, "tool")}. For a description from a small model, switch the tools off.`;
  }
  const seeing = chatModels().find(takesPictures)?.id ?? "a vision model";
  const images = (attached || earlier) > 1 ? "images" : "image";
  return attached
    ? `${model.id} takes only text. Remove the ${images}, or pick ${seeing}.`
    : `${model.id} takes only text, so it does not see the ${images} in this chat.`;
}

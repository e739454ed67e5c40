// The panel of tools and settings, as the fields of a request.

import { byId } from "../dom.js";
import { shared } from "../storage.js";
import { readTools, startTools } from "./tools.js";

const form = byId("setup");
const fields = form.elements;

export function startSetup() {
  startTools();
  for (const field of form.querySelectorAll("[name]")) {
    const keep = shared(field.name, (value) => {
      field.value = value;
      field.dispatchEvent(new Event("change"));
    });
    field.addEventListener("input", () => keep(field.value));
  }
  form.onsubmit = (event) => event.preventDefault();
}

/** Throws if a field cannot be used. */
export function buildRequest(messages) {
  const tools = readTools();
  const system = fields.system.value.trim() ? [{ role: "system", content: fields.system.value }] : [];
  return {
    messages: [...system, ...messages],
    ...(tools.length ? { tools, tool_choice: toolChoice(messages) } : {}),
    temperature: number(fields.temperature),
    max_tokens: number(fields.max_tokens),
  };
}

/** A call is required only once for each message, or the model could never answer. */
function toolChoice(messages) {
  const choice = fields.tool_choice.value;
  return choice === "required" && messages.at(-1).role === "tool" ? "auto" : choice;
}

function number(field) {
  if (!field.validity.valid) throw new Error(`${field.labels[0].textContent.trim()}: ${field.validationMessage}`);
  return field.value ? field.valueAsNumber : undefined;
}

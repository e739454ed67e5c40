// The tool editor. Its text is the only state: the example buttons edit it, and show what it holds.

import { byId, button, count } from "./dom.js";
import { EXAMPLES } from "./examples.js";

const editor = byId("tools");
const state = byId("tools-state");
const toggles = new Map(EXAMPLES.map((example) => [example, button(example.name, "", () => toggle(example))]));

/** Takes a list or one tool, with or without the `function` wrapper, as each is met in documentation. */
export function readTools() {
  let parsed;
  try {
    parsed = JSON.parse(editor.value.trim() || "[]");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  return [parsed?.tools ?? parsed].flat().map((tool, index) => {
    const definition = tool?.function ?? tool;
    if (typeof definition?.name !== "string") throw new Error(`Tool ${index + 1} has no "name".`);
    if (tool.function) return tool;
    const { type = "function", input_schema: parameters, ...rest } = definition;
    return { type, function: { ...rest, parameters: rest.parameters ?? parameters } };
  });
}

export function startTools() {
  byId("examples").append(...toggles.values());
  editor.addEventListener("input", showState);
  showState();
}

/** Turns an example on, unless the editor already has it or holds text that would be lost. */
export function offer(example) {
  const chip = toggles.get(example);
  if (chip.ariaPressed === "false") chip.click();
}

export const toolsText = (tools) => (tools.length ? JSON.stringify(tools, null, 2) : "");

function toggle(example) {
  const tools = readTools();
  const others = tools.filter((tool) => tool.function.name !== example.name);
  editor.value = toolsText(others.length < tools.length ? others : [...tools, example.tool]);
  editor.dispatchEvent(new Event("input", { bubbles: true }));
}

function showState() {
  let names = null;
  try {
    names = readTools().map((tool) => tool.function.name);
    state.textContent = names.length ? `${count(names.length, "tool")}: ${names.join(", ")}` : "No tools: plain chat.";
  } catch (error) {
    state.textContent = error.message;
  }
  state.classList.toggle("bad", !names);
  editor.ariaInvalid = String(!names);
  for (const [example, chip] of toggles) {
    chip.disabled = !names;
    chip.ariaPressed = String(names?.includes(example.name) ?? false);
  }
}

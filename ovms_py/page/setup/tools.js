// The tool editor. Its text is the only state: the example buttons edit it, and show what it holds.

import { changed } from "../changes.js";
import { byId, button, count } from "../dom.js";
import { EXAMPLES } from "./examples.js";
import { schemaOf, toolFaults } from "./tool-faults.js";
import { withoutTool, withTool } from "./tool-text.js";

const SHOWN_FAULTS = 3;
const editor = byId("tools");
const state = byId("tools-state");
const toggles = new Map(EXAMPLES.map((example) => [example, button(example.name, "", () => toggle(example))]));

let toolCount = 0;
let ownText = null; // the user's, while the editor holds an example that was lent to one chat

export const countTools = () => toolCount;

/** The tools, as a chat request writes them. */
export function readTools() {
  return writtenTools().map((tool) => {
    const { name, description, strict } = tool.function ?? tool;
    const parameters = schemaOf(tool.function ?? tool);
    return { type: "function", function: { name, description, parameters, strict } };
  });
}

export function startTools() {
  byId("examples").append(...toggles.values());
  for (const event of ["input", "change"]) {
    editor.addEventListener(event, () => {
      ownText = null;
      showState();
    });
  }
  showState();
}

/** Turns an example on for this chat alone, as a tool that nobody asked for spoils a small model's other answers. */
export function lend(example) {
  if (toggles.get(example).disabled || writtenTools().some((tool) => nameOf(tool) === example.name)) return;
  ownText ??= editor.value;
  editor.value = withTool(editor.value, example.tool);
  showState();
}

export function takeBackLent() {
  editor.value = ownText ?? editor.value;
  ownText = null;
  showState();
}

/** Takes a list or one tool, with or without the `function` wrapper, as each is met in documentation. */
function writtenTools() {
  let parsed;
  try {
    parsed = JSON.parse(editor.value.trim() || "[]", keepingDigits);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  const tools = Array.isArray(parsed?.tools) ? parsed.tools : [parsed].flat();
  tools.forEach((tool, index) => {
    const name = (tool?.function ?? tool)?.name;
    if (typeof name !== "string") throw new Error(`Tool ${index + 1} has no "name".`);
    if (!name.trim()) throw new Error(`Tool ${index + 1} has an empty name.`);
  });
  return tools;
}

function keepingDigits(key, value, context) {
  const isRounded = typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER;
  return isRounded && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
}

const nameOf = (tool) => (tool.function ?? tool).name;

/** An example that has been edited is the user's own. */
const isExample = (tool, example) => JSON.stringify(tool) === JSON.stringify(example.tool);

function toggle(example) {
  const tools = writtenTools();
  const index = tools.findIndex((tool) => isExample(tool, example));
  if (index < 0 && tools.some((tool) => nameOf(tool) === example.name)) {
    state.textContent = `Your own ${example.name} stays. To add the example, rename or delete it.`;
    return;
  }
  editor.value = index < 0 ? withTool(editor.value, example.tool) : withoutTool(editor.value, index);
  editor.dispatchEvent(new Event("input"));
}

function showState() {
  let tools = null;
  let faults;
  try {
    tools = writtenTools();
    faults = toolFaults(tools);
  } catch (error) {
    faults = [error.message];
  }
  const more = faults.length > SHOWN_FAULTS ? [`And ${faults.length - SHOWN_FAULTS} more.`] : [];
  state.textContent = faults.length ? [...faults.slice(0, SHOWN_FAULTS), ...more].join("\n") : summary(tools);
  state.classList.toggle("bad", faults.length > 0);
  editor.ariaInvalid = String(faults.length > 0);
  for (const [example, chip] of toggles) {
    chip.disabled = !tools;
    chip.ariaPressed = String(tools?.some((tool) => isExample(tool, example)) ?? false);
  }
  toolCount = tools?.length ?? 0;
  changed();
}

function summary(tools) {
  return tools.length ? `${count(tools.length, "tool")}: ${tools.map(nameOf).join(", ")}` : "No tools: plain chat.";
}

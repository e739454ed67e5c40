// Elements are built here and nowhere else. A string child always becomes text, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const note = (text) => element("span", { className: "note" }, text);

export const button = (text, className, onclick) => element("button", { type: "button", className, onclick }, text);

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const capitalised = (text) => text.replace(/^./, (first) => first.toUpperCase());

export function byteSize(bytes) {
  const [unit, size] = Object.entries({ GB: 1e9, MB: 1e6 }).find(([, size]) => bytes >= size) ?? ["kB", 1e3];
  return `${(bytes / size).toFixed(unit === "GB" ? 1 : 0)} ${unit}`;
}

/** Leaves equal text alone, or a selection in it would be lost, and a screen reader would read it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Likewise for a sentence of the server's, whose `commands` and --flags are set as code. */
export function setAdvice(node, text) {
  if (node.textContent === text.replaceAll("`", "")) return;
  const parts = text.split(/(`[^`]+`|\B--\w+)/).map((part) => part.replaceAll("`", ""));
  node.replaceChildren(...parts.map((part, index) => (index % 2 ? element("code", {}, part) : part)).filter(Boolean));
}

/** Opens a dialog, and resolves to the value of the button that closed it. That of Escape is empty. */
export async function ask(dialog) {
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue;
}

/** Enter acts, Shift+Enter breaks the line, and the Enter that confirms an input method's word does neither. */
export function onEnter(field, act) {
  field.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the second sign
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    act();
  });
}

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

/** Enter acts, Shift+Enter breaks the line, and the Enter that confirms an input method's word does neither. */
export function onEnter(field, act) {
  field.addEventListener("keydown", (event) => {
    const isComposing = event.isComposing || event.keyCode === 229; // Safari gives only the second sign
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    event.preventDefault();
    act();
  });
}

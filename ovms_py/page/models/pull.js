// Getting a model from the hub: the form, the server's suggestions, and the progress of each pull.

import { button, byId, byteSize, capitalised, element, note, setAdvice, setText } from "../dom.js";
import { get, streamPull } from "../server.js";
import { refreshModels } from "./watch.js";

const field = byId("pull-name");
const pulls = new Map(); // by name: the latest, which may have ended
const suggestions = new Map(); // by name: its item

byId("pull-form").onsubmit = (event) => {
  event.preventDefault();
  if (field.value.trim()) pull(field.value.trim());
};
// The server stops a pull whose page has gone.
addEventListener("beforeunload", (event) => {
  if ([...pulls.values()].some((each) => each.isRunning)) event.preventDefault();
});

export async function showPulling({ allowed, reason }, storedNames) {
  byId("pull-form").hidden = byId("suggested").hidden = !allowed;
  setAdvice(byId("pull-refusal"), reason ?? "");
  if (allowed && !suggestions.size) {
    for (const model of (await get("v1/suggested")).models) suggestions.set(model.name, suggestion(model));
    byId("suggested-models").replaceChildren(...suggestions.values());
  }
  // Only on a change, as the user may have opened or closed the suggestions.
  const isFirst = allowed && !storedNames.length;
  if (byId("first-model").hidden === isFirst) {
    byId("first-model").hidden = !isFirst;
    byId("suggested").open = isFirst;
  }
  for (const [name, item] of suggestions) item.hidden = storedNames.includes(name);
}

function suggestion({ name, about, score, download_bytes: download, size_bytes: size }) {
  const facts = [
    capitalised(about),
    `${byteSize(download)} to download${size === download ? "" : `, converted to ${byteSize(size)}`}`,
    score && `${score} BFCL cases right`,
  ];
  const start = Object.assign(button("Pull", "", () => pull(name)), { ariaLabel: `Pull ${name}` });
  const text = element("div", {}, element("h3", {}, name), note(facts.filter(Boolean).join(" · ")));
  return element("li", {}, text, start);
}

async function pull(name) {
  if (pulls.get(name)?.isRunning) return;
  pulls.get(name)?.node.remove();
  const view = new PullView(name);
  pulls.set(name, view);
  byId("pulls").append(view.node);
  view.node.scrollIntoView({ block: "nearest" });
  try {
    for await (const progress of streamPull(name, view.signal)) view.show(progress);
    if (field.value.trim() === name) field.value = "";
    await refreshModels();
    view.remove(`Pulled ${name}. It is ready to use.`);
  } catch (error) {
    if (view.signal.aborted) view.remove(`Stopped pulling ${name}. Another pull goes on from where this one was.`);
    else view.fail(error.message);
  }
}

class PullView {
  #controller = new AbortController();
  #step = element("span", { role: "status" }, "Starting…");
  #amount = element("span"); // apart, so that a screen reader does not read out every figure
  #bar = element("progress");
  #button = button("Cancel", "", () => this.#controller.abort());
  #name;
  isRunning = true;
  signal = this.#controller.signal;

  constructor(name) {
    this.#name = name;
    this.#bar.ariaLabel = `Progress of ${name}`;
    this.#button.ariaLabel = `Cancel pulling ${name}`;
    const line = element("p", { className: "note" }, this.#step, this.#amount);
    this.node = element("li", {}, element("div", {}, element("h3", {}, name), line), this.#button, this.#bar);
  }

  show({ status, total, completed = 0 }) {
    setText(this.#step, total ? "Downloading" : `${capitalised(status)}…`);
    setText(this.#amount, total ? ` ${byteSize(completed)} of ${byteSize(total)}` : "");
    if (total) this.#bar.value = completed / total;
    else this.#bar.removeAttribute("value");
  }

  fail(message) {
    this.isRunning = false;
    this.#step.textContent = "The pull failed.";
    this.#amount.textContent = "";
    this.#bar.replaceWith(element("p", { className: "problem", role: "alert" }, message));
    Object.assign(this.#button, { textContent: "Dismiss", ariaLabel: `Dismiss ${this.#name}` });
    this.#button.onclick = () => this.remove("");
  }

  remove(outcome) {
    this.isRunning = false;
    if (this.node.contains(document.activeElement)) field.focus();
    this.node.remove();
    setText(byId("models-status"), outcome);
  }
}

// One model in the list, and its buttons.

import { ask, button, byId, byteSize, count, element, setAdvice, setText } from "../dom.js";
import { send } from "../server.js";
import { showView } from "../views.js";
import { chatModels, pick, takesPictures } from "./picker.js";
import { refreshModels } from "./watch.js";

const KINDS = {
  text_generation: "Chat",
  embeddings: "Embeddings",
  rerank: "Rerank",
  speech2text: "Speech to text",
  text2speech: "Text to speech",
};

export class Row {
  #model;
  #facts = element("p", { className: "note facts" });
  #state = element("p", { className: "state" });
  #remark = element("p", { className: "note remark" });
  #error = element("p", { className: "problem error" });
  #failure = element("p", { className: "problem", role: "alert", hidden: true }); // of the last button
  #buttons = { Chat: this.#chat, Unload: this.#unload, Delete: this.#delete };

  constructor(name) {
    for (const [label, action] of Object.entries(this.#buttons)) {
      this.#buttons[label] = button(label, label.toLowerCase(), () => this.#act(action));
      this.#buttons[label].ariaLabel = label === "Chat" ? `Chat with ${name}` : `${label} ${name}`;
    }
    const about = element("div", {}, element("h3", {}, name), this.#facts, this.#state);
    const actions = element("div", { className: "actions" }, ...Object.values(this.#buttons));
    this.node = element("li", {}, about, actions, this.#remark, this.#error, this.#failure);
  }

  update(model, mayDelete, whyNot) {
    const chatModel = chatModels().find(({ id }) => id === model.name);
    const focused = document.activeElement;
    this.#model = model;
    setText(this.#facts, facts(model, chatModel).join(" · "));
    setText(this.#state, state(model).join(" · "));
    setAdvice(this.#remark, whyNot ?? "");
    setText(this.#error, model.error ?? "");
    this.node.classList.toggle("loaded", Boolean(model.loaded));
    this.#buttons.Chat.hidden = !chatModel;
    this.#buttons.Unload.hidden = !model.loaded;
    this.#buttons.Delete.hidden = !mayDelete;
    if (focused.hidden && this.node.contains(focused)) Object.assign(this.node, { tabIndex: -1 }).focus();
  }

  async #act(action) {
    if (this.node.ariaBusy) return;
    this.node.ariaBusy = "true";
    this.#failure.hidden = true;
    try {
      setText(byId("models-status"), (await action.call(this, this.#model)) ?? "");
    } catch (error) {
      Object.assign(this.#failure, { textContent: error.message, hidden: false });
    }
    this.node.ariaBusy = null;
    await refreshModels();
  }

  #chat({ name }) {
    pick(name);
    showView("chat");
    byId("message").focus();
  }

  async #unload({ name }) {
    const { loaded } = await (await send("POST", "v1/unload", { model: name })).json();
    return loaded ? `${name} is in use, and will be unloaded when its requests have ended.` : `Unloaded ${name}.`;
  }

  async #delete({ name, size_bytes: size }) {
    const files = size ? byteSize(size) : "its files";
    byId("delete-title").textContent = `Delete ${name}?`;
    byId("delete-text").textContent = `This removes ${files} from the server's disk. You can pull it again.`;
    if (!(await ask(byId("delete-dialog")))) return;
    await send("DELETE", "api/delete", { model: name });
    return `Deleted ${name}.`;
  }
}

function facts({ kind, precision, size_bytes: size }, chatModel) {
  return [
    KINDS[kind] ?? kind,
    chatModel && takesPictures(chatModel) && "sees images",
    precision,
    size && `${byteSize(size)} on disk`,
  ].filter(Boolean);
}

function state({ loaded }) {
  if (!loaded) return ["Not loaded"];
  if (loaded.state !== "ready") return [loaded.state === "loading" ? "Loading…" : "Restarting…"];
  const { device, memory_bytes: memory, context_length: context, running, waiting, unloads_at: unloadsAt } = loaded;
  const time = unloadsAt && new Date(unloadsAt * 1000).toLocaleTimeString([], { timeStyle: "short" });
  return [
    `Loaded on ${device}`,
    `${byteSize(memory)} of ${device === "CPU" ? "memory" : "system memory"}`, // a GPU's own is not counted
    context && `context of ${count(context, "token")}`,
    running && `${running} running`,
    waiting && `${waiting} waiting`,
    time && !running && `unloads at ${time}`,
  ].filter(Boolean);
}

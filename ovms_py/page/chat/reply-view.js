// A reply in the transcript: reasoning, text and calls in the order that they came, and the figures below.

import { CallView } from "./call-view.js";
import { button, count, element } from "../dom.js";
import { hasProse } from "../speech/prose.js";

export class ReplyView {
  #actions;
  #parts = element("div", { className: "parts" });
  #figures = element("span", { className: "note figures" }, "Waiting for the model…");
  #footer = element("footer", {}, this.#figures);
  #open = null; // the passage that more text of its kind is added to
  #calls = []; // once the reply has ended, only the whole ones
  #sendResults = null; // its row, while results are awaited

  /** `actions` holds the functions `inspect(view)`, `read(text)`, `retry()` and `answer(results)`. */
  constructor(reply, actions) {
    this.reply = reply;
    this.#actions = actions;
    const properties = { className: "reply", ariaLabel: "Reply", ariaBusy: "true" };
    this.node = element("article", properties, this.#parts, this.#footer);
  }

  messages() {
    return this.reply.messages();
  }

  add(chunk) {
    const delta = chunk.choices[0]?.delta ?? {};
    this.reply.add(chunk);
    this.#figures.textContent = "Writing…";
    if (delta.reasoning_content) this.#write("reasoning", delta.reasoning_content);
    if (delta.content) this.#write("text", delta.content);
    for (const { index, function: piece } of delta.tool_calls ?? []) {
      this.#calls[index] ??= this.#beginCall(piece.name);
      this.#calls[index].write(piece.arguments);
    }
  }

  end(error) {
    const { state, content, begunCalls, calls, unseenPictures } = this.reply;
    const isWhole = (_, index) => calls.includes(begunCalls[index]);
    for (const call of this.#calls.filter((call, index) => !isWhole(call, index))) call.showBroken();
    this.#calls = this.#calls.filter(isWhole);
    this.node.ariaBusy = "false";
    if (error) this.#parts.append(element("p", { className: "problem", role: "alert" }, error));
    else if (state === "complete" && !this.#parts.hasChildNodes()) {
      this.#parts.append(element("p", { className: "note" }, "The model wrote no text."));
    }
    if (unseenPictures) {
      const text = `The model did not see ${count(unseenPictures, "image")} of this chat.`;
      this.#parts.append(element("p", { className: "note unseen-pictures" }, text));
    }
    this.askForResults();
    this.#figures.textContent = figures(this.reply).join(" · ");
    const buttons = [
      hasProse(content) && button("Read aloud", "quiet speaks", () => this.#actions.read(content)),
      this.reply.inspection && button("Inspect", "quiet inspect", () => this.#actions.inspect(this)),
      button("Try again", "quiet retry", () => this.#actions.retry()),
    ];
    this.#footer.append(element("div", {}, ...buttons.filter(Boolean)));
  }

  /** The fields keep what was typed into them before. */
  askForResults() {
    if (!this.#calls.length) return;
    for (const call of this.#calls) call.askForResult();
    const label = this.#calls.length > 1 ? "Send results" : "Send result";
    const send = button(label, "primary", () => this.#answer());
    this.#sendResults = element("div", { className: "actions" }, send);
    this.#parts.append(this.#sendResults);
  }

  /** As they are typed. */
  get results() {
    return this.#calls.map((call) => call.field.value);
  }

  get firstField() {
    return this.#calls[0].field;
  }

  /** The first result field that is still blank. */
  get nextField() {
    return this.#sendResults && this.#calls.find((call) => !call.field.value)?.field;
  }

  /** The conversation moves on, with or without results. */
  close() {
    if (!this.#sendResults) return;
    this.#sendResults.remove();
    this.#sendResults = null;
    const { results } = this.reply;
    this.#calls.forEach((call, index) => (results ? call.showResult(results[index]) : call.showUnanswered()));
  }

  #beginCall(name) {
    const call = new CallView(name, () => (this.nextField ? this.nextField.focus() : this.#answer()));
    this.#parts.append(call.node);
    this.#open = null;
    return call;
  }

  #write(kind, text) {
    if (this.#open?.kind !== kind) {
      const passage = element("p", { dir: "auto", className: kind === "text" ? "text" : "" });
      this.#parts.append(kind === "text" ? passage : reasoning(passage));
      this.#open = { kind, text: passage.appendChild(new Text()) };
    }
    this.#open.text.appendData(text);
  }

  #answer() {
    this.#actions.answer(this.results);
  }
}

function reasoning(passage) {
  return element("details", { className: "reasoning", open: true }, element("summary", {}, "Reasoning"), passage);
}

/** The times are the server's. It may hold a call back until the call is whole, so a browser cannot see them. */
function figures({ state, finishReason, filledTheContext, usage, inspection }) {
  if (state !== "complete") return state === "stopped" ? ["Stopped"] : [];
  const { first_token_seconds: first, last_token_seconds: last } = inspection;
  const tokens = usage.completion_tokens;
  return [
    first !== null && `First token ${first < 1 ? `${Math.round(first * 1000)} ms` : `${first.toFixed(1)} s`}`,
    tokens > 1 && last > first && `${((tokens - 1) / (last - first)).toFixed(1)} tokens/s`,
    count(tokens, "token"),
    finishReason === "length" && (filledTheContext ? "cut at the end of the context" : "cut at the token limit"),
  ].filter(Boolean);
}

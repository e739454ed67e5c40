// A tool call in the transcript, and the field for its result.

import { element, note, onEnter } from "../dom.js";

export class CallView {
  #result = element("div", { className: "result", hidden: true });
  // The arguments stay as they were sent: parsing them here would round long numbers.
  #arguments = new Text();

  constructor(name, onDone) {
    this.field = element("textarea", {
      rows: 1,
      placeholder: "What the tool returns",
      spellcheck: false,
      ariaLabel: `Result of ${name}`,
    });
    onEnter(this.field, onDone);
    const title = element("h3", {}, note("Tool call"), " ", element("code", {}, name));
    this.node = element("section", { className: "call" }, title, element("pre", {}, this.#arguments), this.#result);
  }

  write(piece) {
    this.#arguments.appendData(piece);
  }

  showBroken() {
    this.#show(note("This call was cut short or could not be read, so it takes no result."));
  }

  askForResult() {
    this.#show(element("label", {}, "Result", this.field));
  }

  showResult(text) {
    this.#show(note("Result"), element("pre", {}, text));
  }

  showUnanswered() {
    this.#show(note("Not answered, so it is left out of the conversation."));
  }

  #show(...nodes) {
    this.#result.replaceChildren(...nodes);
    this.#result.hidden = false;
  }
}

// The turns of a chat, and which of them are still sent. A turn has a `node`, `pictures` and `messages()`.

import { changed } from "../changes.js";
import { element } from "../dom.js";
import { Question } from "./question.js";

export class History {
  #transcript;
  #turns = [];
  #divider = element("p", { className: "note divider" }, "The model no longer sees the messages above.");
  start = 0; // the place of the first turn that is sent

  constructor(transcript) {
    this.#transcript = transcript;
  }

  add(turn) {
    this.#turns.push(turn);
    this.#transcript.append(turn.node);
    changed();
  }

  pop() {
    const turn = this.#turns.pop();
    turn.node.remove();
    changed();
    return turn;
  }

  clear() {
    this.#turns = [];
    this.start = 0;
    this.#transcript.replaceChildren();
    changed();
  }

  /** Its view, if the last turn is a reply. */
  get latestReply() {
    const turn = this.#turns.at(-1);
    return turn instanceof Question ? undefined : turn;
  }

  get latestQuestion() {
    return this.#turns.findLast((turn) => turn instanceof Question);
  }

  get pictures() {
    return this.#turns.slice(this.start).flatMap((turn) => turn.pictures ?? []).length;
  }

  messages(start) {
    return this.#turns.slice(start).flatMap((turn) => turn.messages());
  }

  get canShorten() {
    return this.laterStart() > this.start;
  }

  /** Past the older half of the questions, so that a call stays with its result. The latest is always sent. */
  laterStart(start = this.start) {
    const questions = [...this.#turns.keys()].filter((at) => at >= start && this.#turns[at] instanceof Question);
    return questions[Math.floor(questions.length / 2)];
  }

  startAt(start) {
    if (start === this.start) return;
    this.start = start;
    this.#turns[start].node.before(this.#divider);
    changed();
  }
}

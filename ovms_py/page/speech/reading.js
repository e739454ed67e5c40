// Reads one reply aloud. Web Audio plays the samples, so the policy need not allow any source of media.

import { showProblem } from "../chat/draft.js";
import { byId } from "../dom.js";
import { streamSpeech } from "../server.js";
import { speaker } from "./choices.js";
import { Prose } from "./prose.js";

const RATE = 24_000; // of the format `pcm`
const LEAD = 15; // seconds of sound to keep ready. More would be wasted by a Stop, and slow the chat model down
const bar = byId("reading");

let current = null;

export const stopReading = () => current?.stop();

/** Stops any other reading, and gives the new one. */
export function startReading() {
  stopReading();
  current = new Reading();
  return current;
}

class Reading {
  #controller = new AbortController();
  #prose = new Prose();
  #queue = Promise.resolve(); // its sentences are asked for one after another
  #context = null;
  #frames = 0; // where the sound so far ends, on the context's clock

  get isStopped() {
    return this.#controller.signal.aborted;
  }

  add(text) {
    if (!this.isStopped) this.#say(this.#prose.add(text));
  }

  /** No more text follows. */
  end() {
    this.#say(this.#prose.endLine());
    this.#then(async () => {
      await this.#playUntil(0);
      await sleep(this.#context?.outputLatency ?? 0); // a wireless speaker is still playing
      this.stop();
    });
  }

  stop() {
    if (this.isStopped) return;
    this.#controller.abort();
    this.#context?.close();
    if (bar.contains(document.activeElement)) byId("message").focus();
    bar.hidden = true;
  }

  #say(sentences) {
    for (const input of sentences) {
      this.#then(async () => {
        this.#context ??= new AudioContext({ sampleRate: RATE });
        bar.hidden = false;
        await this.#playUntil(LEAD);
        for await (const samples of streamSpeech({ ...speaker(), input }, this.#controller.signal)) this.#play(samples);
      });
    }
  }

  #then(step) {
    this.#queue = this.#queue
      .then(() => this.isStopped || step())
      .catch((error) => {
        if (!this.isStopped) showProblem(`The reply could not be read aloud. ${error.message}`);
        this.stop();
      });
  }

  #play(samples) {
    this.#controller.signal.throwIfAborted(); // samples that were already read still arrive
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    // Whole frames, so that the pieces join without a click. A start in the past would overlap the next piece.
    const start = Math.max(this.#frames, Math.ceil((this.#context.currentTime + 0.05) * RATE));
    source.start(start / RATE);
    this.#frames = start + samples.length;
  }

  async #playUntil(secondsLeft) {
    const excess = () => (this.#context ? this.#frames / RATE - this.#context.currentTime - secondsLeft : 0);
    while (!this.isStopped && excess() > 0) await sleep(Math.max(excess(), 0.05));
  }
}

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

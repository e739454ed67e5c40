// The conversation: its turns, and the one request that may be running.

import { button, byId, count } from "../dom.js";
import { chosenModel } from "../models/picker.js";
import { streamChat, TooLong, Unsendable } from "../server.js";
import { buildRequest } from "../setup/setup.js";
import { readsAloud } from "../speech/choices.js";
import { startReading, stopReading } from "../speech/reading.js";
import { showView } from "../views.js";
import { restoreDraft, showProblem, takeDraft, whenRead } from "./draft.js";
import { History } from "./history.js";
import { inspect } from "./inspector.js";
import { Question } from "./question.js";
import { ReplyView } from "./reply-view.js";
import { Reply } from "./reply.js";
import { follow } from "./scrolling.js";

const TOO_LONG_ALONE = "Even alone, this does not fit: shorten it, offer fewer tools, or pick another model.";
const transcript = byId("transcript");
const history = new History(transcript);

let running = null; // the AbortController of the latest reply

export function stop() {
  running?.abort();
  stopReading();
}

export const countPictures = () => history.pictures;

export async function sendDraft(options) {
  await whenRead();
  const draft = running ? null : takeDraft();
  if (draft) say(draft, options);
}

export function say(draft, options) {
  history.latestReply?.close();
  history.add(new Question(draft));
  generate(options);
}

export function clear() {
  stop();
  setRunning(null);
  history.clear();
  inspect(null);
  showProblem("");
}

/** `earlier` is the view of a reply to replace. With `mayShorten`, old turns are left out until the rest fits. */
async function generate({ earlier = null, mayShorten = false } = {}) {
  const controller = new AbortController();
  const view = begin(controller);
  const { reply } = view;
  const reading = readsAloud(history.latestQuestion) ? startReading() : null;
  let failure = null;
  try {
    await write(view, reading, controller.signal, mayShorten);
    reply.state = "complete";
    reading?.end();
  } catch (error) {
    reading?.stop();
    reply.state = controller.signal.aborted ? "stopped" : "failed";
    if (reply.state === "failed") failure = error;
  }
  if (running !== controller) return; // the chat was cleared meanwhile
  if (document.activeElement === byId("stop")) byId("message").focus();
  setRunning(null);
  if (earlier?.reply.isBetterThan(reply)) putBack(earlier, failure);
  else if (failure instanceof Unsendable) takeBack(failure);
  else end(view, failure, reading?.isStopped === false);
}

async function write(view, reading, signal, mayShorten) {
  const { reply } = view;
  reply.model = await chosenModel();
  for (let start = mayShorten ? history.laterStart() : history.start; ; start = history.laterStart(start)) {
    reply.request = { ...buildRequest(history.messages(start)), model: reply.model.id };
    try {
      for await (const chunk of streamChat(reply.request, signal)) {
        signal.throwIfAborted(); // chunks that were already read still arrive
        history.startAt(start); // only now that the server has taken it
        view.add(chunk);
        reading?.add(chunk.choices[0]?.delta.content ?? "");
      }
      return;
    } catch (error) {
      if (!(mayShorten && error instanceof TooLong)) throw error;
      if (history.laterStart(start) === start) throw new Unsendable(`${error.message} ${TOO_LONG_ALONE}`);
    }
  }
}

function begin(controller) {
  const view = new ReplyView(new Reply(), { answer, retry, read, inspect: openInInspector });
  stopReading();
  history.add(view);
  follow();
  setRunning(controller);
  showInInspector(view);
  showProblem("");
  byId("announcer").textContent = "";
  byId("message").focus(); // what had the focus may just have been removed
  return view;
}

function end(view, failure, isReadAloud) {
  const { reply } = view;
  const message = byId("message");
  view.end(failure?.message);
  showInInspector(view);
  if (reply.filledTheContext) showFull("The context is full, so the reply was cut short.", "try again", retry);
  // A screen reader gets the reply once, and not token by token. It would talk over a reply that is read aloud.
  const calls = reply.calls.length ? `${count(reply.calls.length, "tool call")} to answer.` : "";
  byId("announcer").textContent = `${isReadAloud ? "" : reply.content} ${calls}`;
  if (document.activeElement === message && !message.value) view.nextField?.focus();
}

function answer(results, options) {
  const view = history.latestReply;
  view.reply.results = results;
  view.close();
  generate(options);
}

function read(text) {
  const reading = startReading();
  showProblem("");
  reading.add(text);
  reading.end();
}

function retry(options) {
  generate({ ...options, earlier: history.pop() });
}

function putBack(earlier, failure) {
  history.pop();
  history.add(earlier);
  showInInspector(earlier);
  const text = failure ? `The earlier reply stays, as the new one failed. ${failure.message}` : "";
  if (failure instanceof TooLong) showFull(text, "try again", retry);
  else showProblem(text);
}

/** What the server refused goes back to where it was written, or every later request would be refused too. */
function takeBack(failure) {
  history.pop();
  const canShorten = history.canShorten;
  const question = history.latestReply ? null : history.pop();
  const view = history.latestReply;
  if (question) restoreDraft(question);
  else view.reply.results = null;
  view?.askForResults();
  showInInspector(view);
  const resend = question ? sendDraft : (options) => answer(view.results, options);
  if (!(failure instanceof TooLong)) showProblem(`Not sent. ${failure.message}`);
  else if (view) showFull(`Not sent, as the chat is full. ${failure.message}`, "send", resend, canShorten);
  else showProblem(`Not sent. ${failure.message} ${TOO_LONG_ALONE}`);
  (question ? byId("message") : view.firstField).focus();
}

/** Offers the ways on from a full context. A new chat keeps the draft. */
function showFull(text, verb, act, canShorten = history.canShorten) {
  const shorten = button(`Leave out older messages and ${verb}`, "", () => act({ mayShorten: true }));
  showProblem(text, ...(canShorten ? [shorten] : []), button("Start a new chat", "", () => byId("new-chat").click()));
}

function openInInspector(view) {
  showInInspector(view);
  showView("inspector");
  byId("inspector").focus();
}

function showInInspector(view) {
  for (const node of transcript.children) node.ariaCurrent = node === view?.node ? "true" : null;
  inspect(view?.reply);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
}

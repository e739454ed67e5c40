// The conversation: its turns, and the one request that may be running.

import { byId, count } from "./dom.js";
import { restoreDraft, showProblem } from "./draft.js";
import { inspect } from "./inspector.js";
import { chosenModel } from "./models.js";
import { Question } from "./question.js";
import { ReplyView } from "./reply-view.js";
import { Reply } from "./reply.js";
import { follow } from "./scrolling.js";
import { streamChat, Unsendable } from "./server.js";
import { buildRequest } from "./setup.js";
import { showView } from "./views.js";

const transcript = byId("transcript");
const views = new WeakMap(); // of each reply

let turns = []; // questions and replies
let view = null; // of the latest reply
let running = null; // its AbortController

export const isRunning = () => running !== null;

export const stop = () => running?.abort();

export function say(draft) {
  turns.push(new Question(draft));
  transcript.append(turns.at(-1).node);
  generate();
}

export function clear() {
  stop();
  setRunning(null);
  turns = [];
  view = null;
  transcript.replaceChildren();
  inspect(null);
  showProblem("");
}

async function generate() {
  const reply = new Reply();
  const messages = turns.flatMap((turn) => turn.messages());
  const controller = new AbortController();
  begin(reply, controller);
  try {
    reply.request = { ...buildRequest(messages), model: await chosenModel() };
    for await (const chunk of streamChat(reply.request, controller.signal)) {
      controller.signal.throwIfAborted(); // chunks that were already read still arrive
      reply.add(chunk);
      view.add(chunk.choices[0]?.delta ?? {});
    }
    reply.state = "complete";
  } catch (error) {
    if (error instanceof Unsendable && running === controller) return takeBack(error.message);
    reply.state = controller.signal.aborted ? "stopped" : "failed";
    if (reply.state === "failed") reply.error = error.message;
  }
  if (running === controller) end(reply); // or else the chat was cleared meanwhile
}

function begin(reply, controller) {
  view?.close();
  view = new ReplyView(reply, actions(reply));
  views.set(reply, view);
  turns.push(reply);
  transcript.append(view.node);
  follow();
  setRunning(controller);
  showInInspector(reply, view);
  showProblem("");
  byId("announcer").textContent = "";
  byId("message").focus(); // what had the focus may just have been removed
}

function end(reply) {
  const message = byId("message");
  if (document.activeElement === byId("stop")) message.focus();
  setRunning(null);
  view.end();
  showInInspector(reply, view);
  // A screen reader gets the reply once, and not token by token.
  const calls = reply.calls.length ? `${count(reply.calls.length, "tool call")} to answer.` : "";
  byId("announcer").textContent = `${reply.content} ${calls}`;
  if (document.activeElement === message && !message.value) view.nextField?.focus();
}

/** What the server refused goes back to where it was written, or every later request would be refused too. */
function takeBack(reason) {
  turns.pop();
  view.node.remove();
  const question = turns.at(-1) instanceof Question ? turns.pop() : null;
  if (question) {
    question.node.remove();
    restoreDraft(question);
  } else turns.at(-1).results = null;
  setRunning(null);
  view = views.get(turns.at(-1)) ?? null;
  view?.askForResults();
  showInInspector(turns.at(-1), view);
  showProblem(`Not sent. ${reason}`);
  (question ? byId("message") : view.firstField).focus();
}

function actions(reply) {
  return {
    answer(results) {
      reply.results = results;
      generate();
    },
    retry() {
      turns.pop();
      view.node.remove();
      generate();
    },
    inspect(itsView) {
      showInInspector(reply, itsView);
      showView("inspector");
      byId("inspector").focus();
    },
  };
}

function showInInspector(reply, itsView) {
  for (const node of transcript.children) node.ariaCurrent = node === itsView?.node ? "true" : null;
  inspect(reply);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = isRunning();
  byId("stop").hidden = !isRunning();
}

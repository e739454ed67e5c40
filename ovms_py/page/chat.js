// The conversation: its turns, and the one request that may be running.

import { byId, count, element } from "./dom.js";
import { inspect } from "./inspector.js";
import { chosenModel } from "./models.js";
import { ReplyView } from "./reply-view.js";
import { Reply } from "./reply.js";
import { follow } from "./scrolling.js";
import { streamChat } from "./server.js";
import { buildRequest } from "./setup.js";
import { showView } from "./views.js";

const transcript = byId("transcript");

let turns = []; // each has messages()
let view = null; // of the latest reply
let running = null; // its AbortController

export const isRunning = () => running !== null;

export const stop = () => running?.abort();

export function say(content) {
  turns.push({ messages: () => [{ role: "user", content }] });
  transcript.append(element("p", { className: "user", dir: "auto" }, content));
  generate();
}

export function clear() {
  stop();
  setRunning(null);
  turns = [];
  view = null;
  transcript.replaceChildren();
  inspect(null);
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
    reply.state = controller.signal.aborted ? "stopped" : "failed";
    if (reply.state === "failed") reply.error = error.message;
  }
  if (running === controller) end(reply); // or else the chat was cleared meanwhile
}

function begin(reply, controller) {
  view?.close();
  view = new ReplyView(reply, actions(reply));
  turns.push(reply);
  transcript.append(view.node);
  follow();
  setRunning(controller);
  showInInspector(reply, view);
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
  for (const node of transcript.children) node.ariaCurrent = node === itsView.node ? "true" : null;
  inspect(reply);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = isRunning();
  byId("stop").hidden = !isRunning();
}

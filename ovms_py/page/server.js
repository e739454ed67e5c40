// Requests to the server. Every error thrown here has a message that is fit to show.

import { capitalised } from "./dom.js";
import { askForKey, keyHeaders } from "./key.js";

const BROKE_OFF = "The connection to the server broke off before the reply was complete.";
const POLL_PATIENCE = 10_000; // milliseconds
const SERVERS_TYPES = /json|event-stream|audio/;
const SIGN_IN = "It may want you to sign in: try reloading the page.";
const UNREACHED = "It cannot reach the server. Is that still running?";
const PROXY_ADVICE = {
  200: SIGN_IN,
  401: SIGN_IN,
  403: SIGN_IN,
  413: "The request is larger than it allows.",
  502: UNREACHED,
  503: UNREACHED,
  504: "It gave up waiting for the server. Try again, or raise its timeout.",
};

/** The server would refuse the same messages again. */
export class Unsendable extends Error {}

/** It may take fewer of them. */
export class TooLong extends Unsendable {}

/** A poll does not ask for the key, nor wait for long. */
export async function get(path, { isPoll = false } = {}) {
  const options = isPoll ? { signal: AbortSignal.timeout(POLL_PATIENCE) } : {};
  return parsed(await (await request(path, options, { mayAsk: !isPoll })).text().catch(brokeOff));
}

export function send(method, path, body, signal) {
  return request(path, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });
}

/** Yields the chunks of a chat completion. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true }, inspect: true };
  for await (const line of lines(await send("POST", "v1/chat/completions", streamed, signal))) {
    if (line === "data: [DONE]") return;
    if (line.startsWith("data: ")) yield parsed(line.slice("data: ".length));
  }
  brokeOff();
}

/** Yields the progress of a pull, until it has succeeded. */
export async function* streamPull(model, signal) {
  for await (const line of lines(await send("POST", "api/pull", { model }, signal))) {
    if (!line.trim()) continue;
    const progress = parsed(line);
    if (progress.status === "success") return;
    yield progress;
  }
  brokeOff();
}

export async function transcribe(model, recording, signal) {
  const body = new FormData();
  body.set("model", model);
  body.set("file", recording);
  const response = await request("v1/audio/transcriptions", { method: "POST", body, signal });
  return parsed(await response.text().catch(brokeOff)).text;
}

/** Yields samples from -1 to 1. */
export async function* streamSpeech(body, signal) {
  const response = await send("POST", "v1/audio/speech", { ...body, response_format: "pcm" }, signal);
  let unfinished = []; // a chunk may end inside a sample
  for await (const chunk of chunks(response.body)) {
    const bytes = new Uint8Array(unfinished.length + chunk.length);
    bytes.set(unfinished);
    bytes.set(chunk, unfinished.length);
    const samples = new Int16Array(bytes.buffer, 0, Math.floor(bytes.length / 2));
    unfinished = bytes.slice(samples.byteLength);
    if (samples.length) yield Float32Array.from(samples, (sample) => sample / 2 ** 15);
  }
}

async function request(path, options, { mayAsk = true } = {}) {
  for (;;) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...keyHeaders() } }).catch(() => {
      throw new Error("The server does not answer. Is it still running?");
    });
    const type = response.headers.get("Content-Type");
    if (response.ok && (!type || SERVERS_TYPES.test(type))) return response;
    const error = errorIn(await response.json().catch(() => null));
    if (!error || response.status !== 401) throw refusal(response.status, error ?? { message: byProxy(response) });
    if (!mayAsk || !(await askForKey())) throw new Error("This server needs an API key.");
  }
}

/** Ollama's routes give the message alone. */
function errorIn(body) {
  const error = typeof body?.error === "string" ? { message: body.error } : body?.error;
  return error?.message ? error : null;
}

function refusal(status, { message, code, param }) {
  if (status === 413 || code === "context_length_exceeded") return new TooLong(message);
  if (!param?.startsWith("messages[")) return new Error(message);
  return new Unsendable(capitalised(message.replace(`${param}: `, ""))); // the user never saw the field
}

/** The server itself always answers in JSON. */
function byProxy({ ok, status }) {
  const answer = ok ? "a web page" : `HTTP status ${status}`;
  return `A proxy answered in the server's place, with ${answer}. ${PROXY_ADVICE[status] ?? ""}`.trim();
}

function parsed(text) {
  let body;
  try {
    body = JSON.parse(text);
  } catch {
    brokeOff();
  }
  const error = errorIn(body);
  if (error) throw new Error(error.message);
  return body;
}

function brokeOff() {
  throw new Error(BROKE_OFF);
}

async function* chunks(stream) {
  const reader = stream.getReader();
  for (;;) {
    const { value, done } = await reader.read().catch(brokeOff);
    if (done) return;
    yield value;
  }
}

async function* lines(response) {
  let unfinished = "";
  for await (const text of chunks(response.body.pipeThrough(new TextDecoderStream()))) {
    const pieces = text.split("\n");
    pieces[0] = unfinished + pieces[0];
    unfinished = pieces.pop();
    yield* pieces;
  }
}

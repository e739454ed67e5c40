// Requests to the server. Every error thrown here has a message that is fit to show.

import { askForKey, keyHeaders } from "./key.js";

const BROKE_OFF = "The connection to the server broke off before the reply was complete.";
const POLL_PATIENCE = 10_000; // milliseconds

/** The server would refuse the same messages again. */
export class Unsendable extends Error {}

/** A poll does not ask for the key, nor wait for long. */
export async function listModels({ isPoll = false } = {}) {
  const options = isPoll ? { signal: AbortSignal.timeout(POLL_PATIENCE) } : {};
  const { data } = await (await request("v1/models", options, { mayAsk: !isPoll })).json();
  return data.map((model) => model.id);
}

/** Yields the chunks of a chat completion. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true }, inspect: true }),
    signal,
  });
  for await (const line of lines(response)) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(BROKE_OFF);
}

async function request(path, options, { mayAsk = true } = {}) {
  for (;;) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...keyHeaders() } }).catch(() => {
      throw new Error("The server does not answer. Is it still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    if (!mayAsk || !(await askForKey())) throw new Error("This server needs an API key.");
  }
}

async function refusal(response) {
  const { message, code, param } = (await response.json().catch(() => null))?.error ?? {}; // a proxy answers in HTML
  const isUnsendable = response.status === 413 || code === "context_length_exceeded" || param?.startsWith("messages[");
  return new (isUnsendable ? Unsendable : Error)(message ?? `The request failed with HTTP status ${response.status}.`);
}

async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => {
      throw new Error(BROKE_OFF);
    });
    if (done) return;
    const pieces = value.split("\n");
    pieces[0] = unfinished + pieces[0];
    unfinished = pieces.pop();
    yield* pieces;
  }
}

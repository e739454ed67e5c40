// One reply of the model: its chunks, joined.

export class Reply {
  model = null; // its entry in the list of models
  request = null;
  reasoning = "";
  content = "";
  begunCalls = []; // by their index in the stream
  results = null; // one for each of `calls`, once they are sent
  finishReason = null;
  usage = null;
  inspection = null;
  state = "running"; // then "complete", "stopped" or "failed"

  add({ choices: [choice], usage, inspection }) {
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.content += choice?.delta.content ?? "";
    for (const { index, ...piece } of choice?.delta.tool_calls ?? []) {
      if (this.begunCalls[index]) this.begunCalls[index].function.arguments += piece.function.arguments;
      else this.begunCalls[index] = piece;
    }
    this.finishReason ??= choice?.finish_reason;
    this.usage ??= usage;
    this.inspection ??= inspection;
  }

  /** The whole ones. A call that came in pieces and was cut or broken is left with invalid JSON. */
  get calls() {
    return this.begunCalls.filter((call) => isJson(call.function.arguments));
  }

  get filledTheContext() {
    return this.finishReason === "length" && this.usage?.total_tokens >= (this.model.context_length ?? Infinity);
  }

  /** How many of the request's images were not in the prompt. */
  get unseenPictures() {
    const parts = this.request?.messages.flatMap((message) => message.content) ?? [];
    return this.inspection ? parts.filter((part) => part.image_url).length - this.inspection.images : 0;
  }

  /** Whether to keep this one, and not a second try that came to less. */
  isBetterThan(other) {
    const rank = ({ state, reasoning, content, begunCalls }) =>
      state === "complete" ? 2 : Number(Boolean(reasoning || content || begunCalls.length));
    return rank(this) > rank(other);
  }

  /** What it adds to the conversation. Calls without results stay out, as many chat templates reject them. */
  messages() {
    const calls = this.results ? this.calls : [];
    if (!this.content && !calls.length) return [];
    return [
      { role: "assistant", content: this.content, reasoning_content: this.reasoning, tool_calls: calls },
      ...calls.map((call, index) => ({ role: "tool", tool_call_id: call.id, content: this.results[index] })),
    ];
  }
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

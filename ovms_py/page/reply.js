// One reply of the model: its chunks, joined.

export class Reply {
  request = null;
  reasoning = "";
  content = "";
  calls = [];
  results = null; // one for each call, once they are sent
  finishReason = null;
  usage = null;
  inspection = null;
  error = null;
  state = "running"; // then "complete", "stopped" or "failed"

  add({ choices: [choice], usage, inspection }) {
    this.reasoning += choice?.delta.reasoning_content ?? "";
    this.content += choice?.delta.content ?? "";
    // The server sends each call whole.
    this.calls.push(...(choice?.delta.tool_calls ?? []).map(({ index, ...call }) => call));
    this.finishReason ??= choice?.finish_reason;
    this.usage ??= usage;
    this.inspection ??= inspection;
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

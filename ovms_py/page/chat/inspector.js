// The prompt and the raw reply, with control tokens set apart from text that only spells them.

import { byId, count, element, note } from "../dom.js";
import { findings } from "./findings.js";

const SHOWN_REPEATS = 3;
const ABSENT = {
  none: "After a reply, this shows the prompt that the model saw and the tokens that it wrote.",
  running: "The tokens come with the end of the reply.",
  stopped: "The reply was stopped before its tokens came. To look at one that runs on, set Max tokens.",
  failed: "The request failed, so there is nothing to show.",
};

export function inspect(reply) {
  byId("inspection").replaceChildren(...(reply?.inspection ? report(reply) : [note(ABSENT[reply?.state ?? "none"])]));
  byId("inspector").scrollTop = 0;
}

function report(reply) {
  const { inspection, usage } = reply;
  const items = findings(reply).map(({ text, isWarning }) =>
    element("li", { className: isWarning ? "warning" : "" }, text),
  );
  const legend = [note("Legend"), mark("control", "control token"), mark("spelled", "only spelled")];
  return [
    element("ul", { className: "findings" }, ...items),
    element("p", { className: "legend" }, ...legend),
    ...section("raw-reply", "Raw reply", inspection.reply, usage.completion_tokens),
    ...section("prompt", "Prompt", inspection.prompt, usage.prompt_tokens),
  ];
}

function section(id, title, runs, tokens) {
  const text = element("pre", { id, className: "runs" });
  for (const piece of folded(runs)) text.append(piece); // there may be more runs than a call takes arguments
  return [element("h3", {}, title, " ", note(count(tokens, "token"))), text];
}

/** An image is one control token, hundreds of times over. */
function* folded(runs) {
  for (let at = 0; at < runs.length; ) {
    const run = runs[at];
    let times = 1;
    while (run.kind === "control" && runs[at + times]?.kind === "control" && runs[at + times].id === run.id) times++;
    yield show(run);
    if (times > SHOWN_REPEATS) yield note(` × ${times} `);
    at += times > SHOWN_REPEATS ? times : 1;
  }
}

function show({ kind, text, id }) {
  if (kind === "text") return text;
  return mark(
    kind,
    text,
    kind === "control" ? `Control token ${id}` : `Ordinary tokens that spell control token ${id}`,
  );
}

function mark(className, text, title = "") {
  return element("span", { className, title }, text);
}

// Why a reply did or did not give a call, in words. Each finding rests on what the server reported.

import { count } from "../dom.js";

export function findings(reply) {
  const { broken_calls: broken, reply: runs, breaches, retries, withheld_call: withheld } = reply.inspection;
  const spelled = [...new Set(runs.filter((run) => run.kind === "spelled").map((run) => run.text))];
  const isCut = reply.finishReason === "length";
  const warnings = [
    broken &&
      `${count(broken, "call")} began but ${isCut ? "did not finish" : "could not be read"}, and came back as text.`,
    ...breaches.map(({ name, messages }) => `A call of ${name} broke its schema. ${messages.join(" ")}`),
    retries.length && `The model was told so, and tried again in ${count(retries.length, "hidden turn")}.`,
    withheld && `A call of ${withheld.name} was withheld, as its probability was ${withheld.probability.toFixed(2)}.`,
    isCut && `The ${reply.filledTheContext ? "end of the context" : "token limit"} cut the reply short.`,
    spelled.length &&
      `The reply spells ${spelled.join(", ")} in ordinary tokens. ` +
        (reply.calls.length
          ? "Only under a grammar does that count as the token."
          : "To the parser that is just text."),
  ];
  const isExplained = (broken || breaches.length || withheld) && !reply.calls.length;
  return [
    ...(isExplained ? [] : [{ text: outcome(reply), isWarning: false }]),
    ...warnings.filter(Boolean).map((text) => ({ text, isWarning: true })),
  ];
}

function outcome({ calls, request, inspection: { tool_parser: parser } }) {
  if (calls.length) return `The ${parser} parser read ${count(calls.length, "call")}.`;
  if (!request.tools) return "No tools were offered, so no call was looked for.";
  if (request.tool_choice === "none") return "Tool choice was none, so no call was looked for.";
  if (!parser) return "This model has no tool parser, so no call was looked for. Name one with --tool_parser.";
  return `The ${parser} parser found no call.`;
}

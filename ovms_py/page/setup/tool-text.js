// Adds a tool to the editor's text, or takes one out, and leaves every other character as the user wrote it.
// The text is valid JSON: a list of tools, an object with one under "tools", or a single tool.

const TOKENS = /"(?:[^"\\]|\\.)*"|[[\]{},]/g;

export function withTool(text, tool) {
  const added = JSON.stringify(tool, null, 2).replace(/^/gm, "  ");
  const marks = listMarks(text);
  if (!marks) return `[\n${text.trim() ? `${text.trim()},\n` : ""}${added}\n]`;
  const before = text.slice(0, marks.at(-1)).trimEnd();
  return `${before}${before.endsWith("[") ? "" : ","}\n${added}\n${text.slice(marks.at(-1))}`;
}

export function withoutTool(text, index) {
  const marks = listMarks(text);
  if (!marks) return "";
  const [start, end] = [marks[index], marks[index + 1]];
  if (index) return text.slice(0, start) + text.slice(text.slice(0, end).trimEnd().length);
  const rest = text.slice(0, start + 1) + text.slice(marks.length > 2 ? end + 1 : end);
  return rest.trim() === "[]" ? "" : rest;
}

/** Where the list opens, where its commas are and where it closes. Null if the text has no list. */
function listMarks(text) {
  const marks = [];
  let [depth, listDepth, previous] = [0, 0, ""];
  for (const { 0: token, index } of text.matchAll(TOKENS)) {
    if (token === "[" || token === "{") depth++;
    if (!listDepth && token === "[" && (depth === 1 || (depth === 2 && previous === '"tools"'))) listDepth = depth;
    if (listDepth && depth === listDepth && "[,]".includes(token)) marks.push(index);
    if (token === "]" && depth === listDepth) return marks;
    if (token === "]" || token === "}") depth--;
    previous = token;
  }
  return null;
}
